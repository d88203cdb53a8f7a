"""Export of a policy as one C function, with a block each for encoding, masking, logits and action selection."""

import hashlib
import os
import re
import textwrap

from ..._storage.archive import as_path, replace_file
from ..layout import format_action_layout, format_observation_layout, quote_for_comment
from ..policy_spec import PolicySpec
from ..suffixes import C_SUFFIXES
from .action_selection import count_uniforms, render_action_selection
from .c_source import render_template
from .logits import render_logits
from .masks import render_mask_lookup
from .observations import render_encoding

_MAX_STACK_DOUBLES = 2**16
_LAYOUT_PREFIX = " *                "

_HEADER = """
/* Exported by fastpg: $policy
 *
 * observation  ${NAME}_OBSERVATION_SIZE values: the environment's observation, flattened as follows.
$layout
 * mask         ${NAME}_MASK_SIZE bytes, with 0 for each masked action; or NULL for the policy's default.
 * uniforms     ${NAME}_UNIFORMS_SIZE random numbers in [0, 1) to sample an action; or NULL for the greedy action.
 * action       Output: ${NAME}_ACTION_SIZE values in the environment's action space, flattened as follows.
$action_layout
 *
 * Returns 0 on success. On failure, action is unchanged and the return value is
 *   -1  if observation or action is NULL, or an element of uniforms is outside [0, 1)
 *   -2  if observation is not finite, or is outside its discrete space
 *   -3  if mask allows no action, or is required and NULL
 *   -6  if a logit or a mean overflows
 *
 * The function is stateless and thread-safe. Compiling with -ffast-math disables its checks for non-finite values.
 */
#ifndef $guard
#define $guard
#include <math.h>

#define ${NAME}_OBSERVATION_SIZE $observation_size
#define ${NAME}_MASK_SIZE $mask_size
#define ${NAME}_UNIFORMS_SIZE $uniforms_size
#define ${NAME}_ACTION_SIZE $action_size

static inline int ${name}_act(
    const double *observation, const unsigned char *mask, const double *uniforms, double *action
) {
    if (!observation || !action) return -1;
    for (long i = 0; uniforms && i < $uniforms_size; i++)
        if (!(uniforms[i] >= 0 && uniforms[i] < 1)) return -1;

$body
    return 0;
}
#endif
"""


def write_header(policy: PolicySpec, path: str | os.PathLike[str], name: str) -> None:
    """Write a C header that defines the function `<name>_act` for `policy`."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C identifier: an ASCII letter followed by letters, digits or _; got {name!r}")
    path = as_path(path)
    if path.suffix.lower() not in C_SUFFIXES:
        raise ValueError(
            f"export_c writes a policy only as C source, so the suffix of path must be like .h or .c; got {path}. "
            "For an ONNX model, use export_onnx"
        )
    output_count = policy.actions.output_count
    stack_size = output_count + (policy.features.n_inputs if policy.features else 0)
    if stack_size > _MAX_STACK_DOUBLES:
        raise ValueError(
            f"an exported policy must have at most {_MAX_STACK_DOUBLES:,} inputs and outputs; got {stack_size:,}"
        )
    blocks = [
        render_encoding(policy),
        render_mask_lookup(policy),
        render_logits(policy),
        render_action_selection(policy),
    ]
    body = textwrap.indent("\n\n".join(blocks), "    ")
    text = render_template(
        _HEADER,
        name=name,
        NAME=name.upper(),
        # The guard hashes the body, so including two policies with the same name is a compile error, not a no-op.
        guard=f"FASTPG_{hashlib.sha256((name + body).encode()).hexdigest()[:16].upper()}",
        policy=quote_for_comment(policy.label),
        layout=textwrap.indent(format_observation_layout(policy), _LAYOUT_PREFIX),
        action_layout=textwrap.indent(format_action_layout(policy.actions), _LAYOUT_PREFIX),
        observation_size=policy.space.value_count,
        mask_size=policy.actions.mask_size,
        uniforms_size=count_uniforms(policy),
        action_size=policy.actions.size,
        body=body,
    )
    replace_file(path, lambda file: file.write(f"{text}\n".encode("ascii")))
