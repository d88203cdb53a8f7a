"""Configures parallel test runs, and applies the `kernel` marker."""

import os
from importlib import import_module

import pytest
from threadpoolctl import threadpool_limits

# pytest-xdist runs a process on each core, so more BLAS threads would only contend. BLAS reads these when it is loaded.
BLAS_THREAD_VARIABLES = "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"
os.environ.update(dict.fromkeys(BLAS_THREAD_VARIABLES, "1"))

# These modules check that fastpg itself limits BLAS to one thread, so they run with two.
MULTITHREADED_BLAS_MODULES = {"test_workers"}

# `pytest -m kernel` runs these modules, whose results depend on the build of the kernel.
KERNEL_MODULES = {
    "test_action_spaces",
    "test_mixed_actions",
    "test_short_episodes",
    "test_observation_wrappers",
    "test_actor_critic",
    "test_trigonometry",
    "test_pending_steps",
    "test_bits",
    "test_classic_control",
    "test_dense",
    "test_distributions",
    "test_elementary",
    "test_reference_parity",
    "test_features",
    "test_format_1",
    "test_fast_paths",
    "test_gae",
    "test_gradients",
    "test_heuristics",
    "test_jit",
    "test_lanes",
    "test_long_episodes",
    "test_masks",
    "test_mlp",
    "test_natural_gradient",
    "test_actor_critic_fast_paths",
    "test_policies",
    "test_population",
    "test_population_batching",
    "test_ppo_reference",
    "test_reference",
    "test_released",
    "test_released_0_3",
    "test_returns",
    "test_rollouts",
    "test_sampling",
    "test_scores",
    "test_worked_example",
}

# A module runs in one worker, which builds its fixtures and compiles its models once. The slowest modules start first,
# so that the workers finish together.
SLOWEST_MODULES = [
    "test_examples",
    "test_trust_region",
    "test_interruption",
    "test_docs",
    "test_ppo",
    "test_workers",
    "test_natural_gradient",
    "test_random_variates",
    "test_jit_models",
    "test_export",
    "test_jit_validation",
    "test_released_0_3",
    "test_cache_invalidation",
    "test_sweep",
    "test_embedding_examples",
    "test_action_spaces",
    "test_mixed_actions",
    "test_short_episodes",
    "test_observation_wrappers",
    "test_custom_algorithms",
    "test_reference_parity",
    "test_summary",
    "test_corrupted_files",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Start no workers if the arguments select a single module."""
    paths = {argument.partition("::")[0] for argument in config.args}
    return 0 if len(paths) == 1 and paths.pop().endswith(".py") else None


def pytest_ignore_collect(collection_path, config):
    """Do not import the other modules under `-m kernel`, so that their dependencies need not be installed."""
    if config.option.markexpr == "kernel" and collection_path.match("test_*.py"):
        return collection_path.stem not in KERNEL_MODULES or None
    return None


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in KERNEL_MODULES and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.kernel)
    ranks = {name: rank for rank, name in enumerate(SLOWEST_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="module", autouse=True)
def set_blas_threads(request):
    """Give BLAS two threads in `MULTITHREADED_BLAS_MODULES` and in the processes that they start."""
    if request.path.stem not in MULTITHREADED_BLAS_MODULES:
        yield
        return
    import_module("scipy.linalg")  # loads the BLAS libraries of NumPy and SciPy
    with pytest.MonkeyPatch.context() as monkeypatch, threadpool_limits(2, user_api="blas"):
        for name in BLAS_THREAD_VARIABLES:
            monkeypatch.setenv(name, "2")
        yield
