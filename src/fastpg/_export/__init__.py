"""Export of a policy as a C header or an ONNX model.

Both formats have the same four stages: encoding, masking, logits and action selection. The modules of this package
hold what the formats share, and each subpackage generates one format.
"""

from .c_header import write_header as write_header
from .onnx_model import write_onnx as write_onnx
from .policy_spec import PolicySpec as PolicySpec
from .suffixes import select_format as select_format
