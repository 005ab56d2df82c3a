"""A recurrent layer (GDN, KDA or Mamba2): a short convolution, and then an update of its state."""

from enum import StrEnum
from functools import partial

from nanprobe.incident import Role
from nanprobe.operations.spec import Columns, Keep, Kind, Operand, Operation, Scan


class Rule(StrEnum):
    """How the state is updated. A snapshot has it as the scalar `rule`."""

    GDN = "GDN"
    KDA = "KDA"
    MAMBA2 = "Mamba2"


_index = partial(Operand, role=Role.INDEX, keep=Keep.WHOLE, is_structure=True)
_before = partial(Operand, role=Role.CACHE, keep=Keep.WHOLE)
_rows = partial(Operand, scan=Scan.FINITE, columns=Columns.FEATURES)

RECURRENT = Operation(
    name="recurrent",
    family=__name__,
    kind=Kind(
        "recurrent", "the recurrent layer ({backend})", part_of_layer="attention", has_state=True
    ),
    operands=(
        Operand("output", Role.OUTPUT, Keep.HEADS, Scan.FINITE),
        # A prefill computes its last state apart from its output. This has the peak of each head's,
        # in the request's last row.
        _rows("new_state_peaks", Role.OUTPUT),
        # The convolution's input. A decode may overwrite it, and a bad one reaches the output.
        _rows("x", Role.INPUT, scan=Scan.UNSCANNED),
        *(_rows(name, Role.INPUT) for name in ("decay", "beta", "gate")),
        _index("query_start_loc", keep=Keep.QUERY_STARTS),
        _index("seq_lens", keep=Keep.LENGTHS),
        # As they were before the call, for the requests whose `state_index` is not -1.
        *map(_before, ("state", "conv_state")),
        _index("state_index"),
        # For each request, the peaks of those two, or -1 where they were not scanned.
        *map(_before, ("state_peaks", "conv_state_peak")),
    ),
    columns=Columns.HEADS,
)

OPERATIONS = (RECURRENT,)
KINDS = (RECURRENT.kind,)
