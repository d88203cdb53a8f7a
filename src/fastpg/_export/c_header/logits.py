"""C code that multiplies the features by θ to fill `out` with any logits, followed by any means.

Each feature is accumulated as soon as it is computed, so no array of features is needed.
"""

import math

import numpy as np

from ...features import MLP, Fourier, Hinges, Kind, Polynomial, RadialBasis, Raw, Tiles
from ...features.mlp import MAX_NORMALIZED_INPUT
from ..feature_maps import MAX_HINGE_INPUT, ExportableMap, iterate_feature_maps
from ..policy_spec import PolicySpec
from .c_source import Tables, render_block, render_table, render_template

_TABLE = "for (long j = 0; j < $outputs; j++) out[j] = theta[row * $outputs + j];"
_CANDIDATES = """
    for (long j = 0; j < $outputs; j++)
        for (long i = 0; i < $n; i++) out[j] += x[j * $n + i] * theta[i];
"""
_ADD = "for (long j = 0; j < $outputs; j++) out[j] += feature * theta[($first + k) * $outputs + j];"
_RAW = """
    for (long k = 0; k < $size; k++) {
        double feature = k < $n ? (x[k] - center[k]) * factor[k] : 1;
        $add
    }
"""
_TILES = """
    for (long tiling = 0; tiling < $tilings; tiling++) {
        long k = tiling;
        const double feature = 1;
        for (long i = 0; i < $n; i++) {
            double position = fmin(fmax((x[i] - low[i]) * factor[i], 0.0), $max_position);
            k = k * $cells + (long)(position + offset[i * $tilings + tiling]);
        }
        $add
    }
"""
_FOURIER = """
    double scaled[$n];
    for (long i = 0; i < $n; i++) scaled[i] = fmod((x[i] - low[i]) * factor[i], 2.0);
    for (long k = 0; k < $size; k++) {
        double half_turns = 0;
        for (long i = $n - 1, digits = k; i >= 0; i--, digits /= $base)
            half_turns += (double)(digits % $base) * scaled[i];
        double feature = cos($pi * half_turns);
        $add
    }
"""
_RADIAL = """
    for (long k = 0; k < $size; k++) {
        double square = 0;
        for (long i = 0; i < $n; i++) {
            double distance = (x[i] - center[k * $n + i]) * factor[i];
            square += distance * distance;
        }
        double feature = exp(-0.5 * square);
        $add
    }
"""
_POLYNOMIAL = """
    for (long k = 0; k < $size; k++) {
        double feature = 1;
        for (long m = k; m; m = parent[m]) feature *= x[input[m]];
        $add
    }
"""
_HINGES = """
    double z[$n];
    for (long i = 0; i < $n; i++) z[i] = fmin(fmax((x[i] - center[i]) * factor[i], -$limit), $limit);
    for (long k = 0; k < $size; k++) {
        double feature = 1;
        if (k < $count) {
            feature = weight[k * ($n + 1)];
            for (long i = 0; i < $n; i++) feature += z[i] * weight[k * ($n + 1) + 1 + i];
            if (feature <= 0) continue;
        } else if (k < $size - 1) {
            feature = z[k - $count] * $linear_scale;
        }
        $add
    }
"""
_MLP = """
    for (long row = 0; row < $rows; row++) {
        double input[$max_width], output[$max_width];
        const double *weight = weights;
        for (long i = 0; i < $n; i++) input[i] = fmin(fmax((x[row * $n + i] - center[i]) / scale[i], -$limit), $limit);
        for (long layer = 0; layer < $layers; layer++) { /* One row of weights per input, then the biases. */
            const long inputs = sizes[layer], units = sizes[layer + 1];
            for (long u = 0; u < units; u++) output[u] = weight[inputs * units + u];
            for (long i = 0; i < inputs; i++)
                for (long u = 0; fabs(input[i]) > 0 && u < units; u++) output[u] += input[i] * weight[i * units + u];
            for (long u = 0; u < units; u++) input[u] = output[u] > 0 ? output[u] : 0;
            weight += (inputs + 1) * units;
        }
        for (long k = 0; k < $size; k++) {
            double feature = k < $size - 1 ? input[k] : 1;
            $add
        }
    }
"""
_ADD_TO_CANDIDATE = "out[row] += feature * theta[k];"


def render_logits(policy: PolicySpec) -> str:
    output_count = policy.actions.output_count
    has_candidates = policy.kind == Kind.CANDIDATES
    lines = [render_table("theta", policy.theta), f"double out[{output_count}] = {{0}};"]
    if policy.features:
        for feature_map, first_row in iterate_feature_maps(policy.features):
            template, tables, values = _select_template(feature_map)
            values |= {
                "n": feature_map.n_inputs,
                "size": feature_map.n_features,
                "rows": output_count if has_candidates else 1,
                "add": _ADD_TO_CANDIDATE
                if has_candidates
                else render_template(_ADD, outputs=output_count, first=first_row),
            }
            lines.append(render_block(feature_map.get_built_in_class().__name__, template, tables, **values))
    else:
        template = _TABLE if policy.kind == Kind.TABULAR else _CANDIDATES
        lines.append(render_template(template, outputs=output_count, n=len(policy.theta)))
    return "\n".join(lines)


def _select_template(features: ExportableMap) -> tuple[str, Tables, dict[str, object]]:
    """Return the C template of a feature map, its constant tables and the values of its placeholders."""
    tables: Tables
    values: dict[str, object]
    match features:
        case Raw():
            center, factor, _ = features.get_kernel_parameters()[0][:, : features.n_features]
            return _RAW, {"center": center, "factor": factor}, {}
        case Tiles():
            factor = features.side / (features.high - features.low)
            values = {
                "tilings": features.tilings,
                "cells": features.tiles_per_side,
                "max_position": features.max_coordinate,
            }
            return _TILES, {"low": features.low, "factor": factor, "offset": features.tiling_offsets}, values
        case Fourier():
            tables = {"low": features.low, "factor": 1 / (features.high - features.low)}
            return _FOURIER, tables, {"base": features.order + 1, "pi": math.pi}
        case RadialBasis():
            return _RADIAL, {"center": features.centers, "factor": np.ones(features.n_inputs) / features.width}, {}
        case Polynomial():
            return _POLYNOMIAL, dict(zip(("parent", "input"), features.get_kernel_parameters()[1].T, strict=True)), {}
        case MLP():
            sizes = [features.n_inputs, *features.hidden_sizes]
            parameters = features.to_saved_tree()["arguments"]
            layers = zip(parameters["weights"], parameters["biases"], strict=True)
            weights = np.concatenate([np.vstack(layer).ravel() for layer in layers])
            tables = {"center": parameters["center"], "scale": parameters["scale"], "sizes": sizes, "weights": weights}
            return _MLP, tables, {"layers": len(sizes) - 1, "max_width": max(sizes), "limit": MAX_NORMALIZED_INPUT}
        case Hinges():
            tables = {"center": features.center, "factor": 1 / features.scale, "weight": features.hinge_weights}
            values = {
                "count": features.count,
                "linear_scale": 1 / math.sqrt(features.n_inputs),
                "limit": MAX_HINGE_INPUT,
            }
            return _HINGES, tables, values
