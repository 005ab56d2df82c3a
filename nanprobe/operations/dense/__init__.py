"""Dense layers: linear layers, MLPs, other modules and the logits, and the values between them.

A block that has no finer site is one too: nothing is known of it but its input and its output.
"""

from functools import partial

from nanprobe.incident import Role
from nanprobe.operations.spec import Columns, Kind, Operand, Operation, Scan

_LINEAR = Kind("linear", "{site} ({backend})")
_MODULE = Kind("module", "{site} ({backend})", feeds_residual=True)
_LOGITS = Kind("logits", "the logits layer ({backend})")
_MIXER = Kind("mixer", "the mixer {site} ({backend})", part_of_layer="mixer", feeds_residual=True)
_FEED_FORWARD = Kind("feed_forward", "the feed-forward {site} ({backend})", feeds_residual=True)

_input = partial(Operand, role=Role.INPUT, scan=Scan.FINITE)
_OPERANDS = (Operand("output", Role.OUTPUT, scan=Scan.FINITE), _input("input"))
_operation = partial(Operation, family=__name__, kind=_MODULE, operands=_OPERANDS)
_passing = partial(
    _operation, why_no_reference="this site only watches values pass, and computes nothing"
)
_whole = partial(_operation, why_no_reference="this block is watched whole, as a black box")

LINEAR = _operation(name="linear", kind=_LINEAR)
QUANTIZED_LINEAR = _operation(name="quantized_linear", kind=_LINEAR)
GATED_MLP = _operation(name="gated_mlp")  # unquantised, with SiLU
MLP = _operation(name="mlp")
MODULE = _operation(name="module")
LOGITS = _operation(
    name="logits",
    kind=_LOGITS,
    operands=(Operand("output", Role.OUTPUT, scan=Scan.CANDIDATES), _input("input")),
    columns=Columns.VOCABULARY,
    rows_are_tokens=False,
)
EMBEDDINGS = _passing(name="embeddings", operands=(_input("inputs_embeds"),))
HIDDEN_STATES = _passing(
    name="hidden_states", operands=(_input("hidden_states"), _input("residual"))
)
MIXER = _whole(name="mixer", kind=_MIXER)
FEED_FORWARD = _whole(name="feed_forward", kind=_FEED_FORWARD)

BLOCKS = (MIXER, FEED_FORWARD)
_LAYERS = (LINEAR, QUANTIZED_LINEAR, GATED_MLP, MLP, MODULE, LOGITS)
OPERATIONS = (*_LAYERS, EMBEDDINGS, HIDDEN_STATES, *BLOCKS)
KINDS = (_LINEAR, _MODULE, _LOGITS, _MIXER, _FEED_FORWARD)
