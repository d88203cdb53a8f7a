"""C code that selects an action from `out` and `uniforms`, using the random numbers as `Policy.act` does."""

import math

import numpy as np

from ..._spaces.actions import MIN_UNIFORM, ActionSpace
from ..._utils.validation import FloatArray
from ..policy_spec import PolicySpec
from .c_source import Tables, render_block, render_template

_SOFTMAX = """
    for (long g = 0; g < $groups; g++) {
        double max_logit = -HUGE_VAL;
        for (long j = start[g]; j < start[g + 1]; j++) {
            if (mask && !mask[j]) continue;
            if (!isfinite(out[j])) return -6;
            if (out[j] > max_logit) max_logit = out[j];
        }
        if (!isfinite(max_logit)) return -3;
        for (long j = start[g]; j < start[g + 1]; j++) out[j] = mask && !mask[j] ? 0 : exp(out[j] - max_logit);
    }
    for (long g = 0; g < $groups; g++) {
        long chosen = start[g];
        double total = 0, cumulative = 0;
        for (long j = start[g]; j < start[g + 1]; j++) {
            total += out[j];
            if (out[j] > out[chosen]) chosen = j;
        }
        for (long j = start[g]; uniforms && j < start[g + 1]; j++)
            if ((cumulative += out[j]) >= fmax(uniforms[g], $min_uniform) * total) {
                chosen = j;
                break;
            }
        action[component[g]] = low[g] + (double)(chosen - start[g]);
    }
"""
_CHECK_MEANS = """
    for (long j = $first_mean; j < $outputs; j++)
        if (!(fabs(out[j]) < 1e300)) return -6;
"""
_GAUSSIAN = """
    for (long j = 0; j < $size; j++) {
        double value = out[$first_mean + j];
        if (uniforms) { /* The Box-Muller transform converts each pair of uniforms to two normals. */
            const double *pair = uniforms + $first_uniform + j - j % 2;
            double radius = sqrt(-2 * log(fmax(pair[0], $min_uniform)));
            double angle = $two_pi * pair[1];
            value += sigma[j] * radius * (j % 2 ? sin(angle) : cos(angle));
        }
        value = fmin(fmax(center[j] + scale[j] * value, low[j]), high[j]);
        action[component[j]] = is_integer[j] ? rint(value) : value;
    }
"""


def count_uniforms(policy: PolicySpec) -> int:
    """Return the number of uniform random numbers per action. The Box-Muller transform consumes them in pairs."""
    return policy.actions.size + policy.actions.mean_count % 2


def render_action_selection(policy: PolicySpec) -> str:
    """Return the blocks that fill `action`. Every check precedes the first write, so a failure leaves it unchanged."""
    space = policy.actions
    blocks = []
    if space.mean_count:
        blocks.append(render_template(_CHECK_MEANS, first_mean=space.mask_size, outputs=space.output_count))
    if space.mask_size:
        blocks.append(_render_softmax(space))
    if space.mean_count:
        blocks.append(_render_gaussian(space, policy.theta[-1, space.mask_size :]))
    return "\n".join(blocks)


def _render_softmax(space: ActionSpace) -> str:
    components = np.flatnonzero(~space.continuous_flags)
    tables: Tables = {
        "start": [*space.group_offsets, space.mask_size],
        "low": np.array(space.low, float)[components],
        "component": components,
    }
    comment = "softmax for each discrete component"
    return render_block(comment, _SOFTMAX, tables, groups=len(components), min_uniform=MIN_UNIFORM)


def _render_gaussian(space: ActionSpace, log_std: FloatArray) -> str:
    components = np.flatnonzero(space.continuous_flags)
    tables: Tables = dict(zip(("center", "scale", "low", "high"), space.affine_map[:, components], strict=True))
    tables |= {"sigma": np.exp(log_std), "is_integer": space.integer_flags[components], "component": components}
    values = {
        "size": len(components),
        "first_mean": space.mask_size,
        "first_uniform": len(space.group_sizes),
        "min_uniform": MIN_UNIFORM,
        "two_pi": math.tau,
    }
    return render_block("Gaussian for each continuous component", _GAUSSIAN, tables, **values)
