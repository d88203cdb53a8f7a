"""C code that selects the policy's default action mask if the caller passes a NULL `mask`."""

import numpy as np

from ...features import Kind
from ..default_masks import MaskInObservation, MasksByState, MasksByVector, RequiredMask, find_default_mask
from ..policy_spec import PolicySpec
from .c_source import Tables, render_block, render_table, render_template

_READ_FROM_OBSERVATION = """
    unsigned char observed_mask[$outputs];
    for (long j = 0; j < $outputs; j++) observed_mask[j] = mask_column[j] < 0 || fabs(observation[mask_column[j]]) > 0;
    if (!mask) mask = observed_mask;
"""
_LOOKUP_BY_STATE = """
    double state = $state;
    if (!(state >= 0 && state < $rows) || state > floor(state)) return -3;
    mask = stored_masks + (long)state * $outputs;
"""
_LOOKUP_BY_VECTOR = """
    for (long first = 0, end = $rows; !mask;) { /* Binary search for x in the sorted keys. */
        long middle = (first + end) / 2, i = 0;
        if (first == end) return -3;
        const double *key = keys + middle * $width;
        while (i < $width && !(x[i] < key[i]) && !(x[i] > key[i])) i++;
        if (i == $width) mask = stored_masks + middle * $outputs;
        else if (x[i] < key[i]) end = middle;
        else first = middle + 1;
    }
"""


def render_mask_lookup(policy: PolicySpec) -> str:
    mask_size = policy.actions.mask_size
    if not mask_size:
        return "if (mask) return -3; /* Continuous actions cannot be masked. */"
    match find_default_mask(policy, np.float64):
        case RequiredMask():
            return "if (!mask) return -3; /* The policy was trained with masks that the caller must supply. */"
        case MaskInObservation(columns):
            statements = render_template(_READ_FROM_OBSERVATION, outputs=mask_size)
            return f"{render_table('mask_column', columns)}\n{statements}"
        case MasksByState(allowed, first_state):
            state = "(double)row" if policy.kind == Kind.TABULAR else f"observation[0] - {first_state}"
            return _render_lookup(
                _LOOKUP_BY_STATE, {"stored_masks": allowed}, state=state, rows=len(allowed), outputs=mask_size
            )
        case MasksByVector(allowed, keys):
            values = {"rows": len(keys), "width": keys.shape[1], "outputs": mask_size}
            return _render_lookup(_LOOKUP_BY_VECTOR, {"keys": keys, "stored_masks": allowed}, **values)
        case None:
            return "/* If mask is NULL, every action is allowed. */"


def _render_lookup(template: str, tables: Tables, **values: object) -> str:
    return f"if (!mask) {render_block('masks stored during training', template, tables, **values)}"
