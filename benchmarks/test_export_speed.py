"""The time to export a small and a large policy to ONNX, against exporting it to C and saving it."""

import subprocess
import sys

import numpy as np
import pytest
from harness import Outcome

import fastpg
from fastpg.features import MLP, Tiles

POLICIES = {
    "a small table": lambda: fastpg.TabularSoftmax(16, 4),
    "a table of 10⁶ entries": lambda: fastpg.TabularSoftmax(250_000, 4),
    "a small MLP": lambda: fastpg.LinearSoftmax(MLP(4, rng=0), 2),
    "an MLP of 1.5·10⁶ weights": lambda: fastpg.LinearGaussian(MLP(500, (1024, 1024), rng=0), 8),
    "a tile coding of 10⁶ entries": lambda: fastpg.LinearSoftmax(Tiles([0] * 4, 1, 16, 11), 3),
}


@pytest.mark.parametrize("name", POLICIES)
def test_export_onnx_against_other_formats(compare, name, tmp_path):
    policy = POLICIES[name]()
    policy.theta = np.random.default_rng(0).normal(size=policy.theta.shape)

    def create_writer(method, file_name):
        def write_file():
            method(tmp_path / file_name)
            return Outcome(1)

        return write_file

    compare(
        f"`export_onnx`, {name}",
        create_writer(policy.export_onnx, "policy.onnx"),
        export_c=create_writer(policy.export_c, "policy.h"),
        save=create_writer(policy.save, "policy.npz"),
        threshold="none",
        min_return=None,
        unit="ms",
    )


def test_onnx_is_not_imported_unless_used(tmp_path):
    program = "import sys, fastpg; fastpg.TabularSoftmax(2, 2).export_c('policy.h'); assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
