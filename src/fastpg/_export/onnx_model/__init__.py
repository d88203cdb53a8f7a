"""Export of a policy as an ONNX model that maps a batch of observations to greedy actions."""

import json
import os

from ..._storage.archive import as_path, replace_file
from ..._utils.extras import import_optional
from ..layout import format_action_layout, format_observation_layout, quote_for_comment
from ..policy_spec import PolicySpec
from ..suffixes import ONNX_SUFFIX
from .action_selection import add_action_selection
from .graph import GraphBuilder, validate_model_size
from .logits import add_logits
from .masks import add_mask
from .observations import add_encoding


def write_onnx(policy: PolicySpec, path: str | os.PathLike[str], *, is_padded: bool = False) -> None:
    """Write `policy` as an ONNX model. `is_padded` says that an observation may have unused candidate rows."""
    path = as_path(path)
    if path.suffix.lower() != ONNX_SUFFIX:
        raise ValueError(f"path must have the suffix {ONNX_SUFFIX}; got {path}. For a C header, use export_c")
    import_optional("onnx")
    validate_model_size(policy.theta.nbytes)

    graph = GraphBuilder()
    observations = add_encoding(graph, policy)
    mask = add_mask(graph, policy, observations, is_padded)
    add_action_selection(graph, policy, add_logits(graph, policy, observations.encoded), mask)

    description = (
        f"Exported by fastpg: {quote_for_comment(policy.label)}\n\n"
        f"Each row of the input is the environment's observation, flattened as follows.\n"
        f"{format_observation_layout(policy)}\n\n"
        f"Each action has the following layout.\n{format_action_layout(policy.actions)}"
    )
    metadata = {"observation_names": json.dumps(policy.observation_names)} if policy.observation_names else {}
    content = graph.create_model(description, metadata).SerializeToString()
    replace_file(path, lambda file: file.write(content))
