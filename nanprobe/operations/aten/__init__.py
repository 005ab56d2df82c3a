"""One ATen operation, which `nanprobe.attach` found inside a module."""

from nanprobe.incident import Role
from nanprobe.operations.spec import Kind, Operand, Operation, Scan

CHANGED_WEIGHTS = Kind(
    "weights",
    "{site} ({backend})",
    sentence="{what} has weights that went bad between two forwards, as seen{where}: {weights}",
)

ATEN = Operation(
    name="aten",
    family=__name__,
    kind=Kind("aten", "{site} ({backend})"),
    # The other operands have the names that the operation's schema gives them.
    operands=(Operand("output", Role.OUTPUT, scan=Scan.FINITE),),
    rows_are_tokens=False,
)

OPERATIONS = (ATEN,)
KINDS = (ATEN.kind, CHANGED_WEIGHTS)
