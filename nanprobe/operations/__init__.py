"""The fixed table of operations. docs/internals/adding-an-operation.md explains how to extend it.

A snapshot may be a stranger's file. It picks from this table, and never names any code itself.
"""

from typing import TYPE_CHECKING

from nanprobe.operations import aten, attention, dense, moe, recurrent, sampler, sparse
from nanprobe.operations.spec import Kind, Operation

if TYPE_CHECKING:
    from nanprobe.incident.snapshot import Snapshot

_FAMILIES = (aten, attention, dense, moe, recurrent, sampler, sparse)

OPERATIONS: dict[str, Operation] = {
    each.name: each for family in _FAMILIES for each in family.OPERATIONS
}
KINDS: dict[str, Kind] = {each.name: each for family in _FAMILIES for each in family.KINDS}


def kind_named(name: str) -> Kind:
    """Look up a record's kind. A site of an unlisted kind is called by its own name."""
    return KINDS.get(name) or Kind(name, "{site} ({backend})")


def operation_of(snapshot: "Snapshot") -> Operation:
    """Look up a snapshot's operation. One from a later release has only the default hooks."""
    return OPERATIONS.get(snapshot.operation) or Operation(
        name=snapshot.operation,
        family=None,
        kind=kind_named(""),
        operands=(),
        why_no_reference=f"there is no reference for the operation {snapshot.operation}",
    )
