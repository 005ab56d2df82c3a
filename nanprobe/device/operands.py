"""Encodes a site's operands as integers, since only integers go to the device and come back."""

from collections.abc import Iterable

from nanprobe.device import layout
from nanprobe.incident import Role
from nanprobe.operations.spec import Operand


class OperandTable:
    def __init__(self, operands: Iterable[Operand]) -> None:
        self._operands = tuple(operands)
        self.codes = {each.name: _code(index, each) for index, each in enumerate(self._operands)}

    def decode(self, meta: int) -> Operand:
        return self._operands[meta >> layout.NAME_SHIFT]


def field(meta: int, shift: int) -> int:
    """Read one four-bit field of a code or a META word."""
    return meta >> shift & 15


def _code(index: int, operand: Operand) -> int:
    # `layout` has a number under the name of each member of `Keep` and `Scan`.
    numbers: dict[str, int] = vars(layout)
    flag = layout.BAD_OUTPUT if operand.role == Role.OUTPUT else layout.BAD_INPUT
    return (
        index << layout.NAME_SHIFT
        | numbers[operand.keep.name] << layout.KEEP_SHIFT
        | numbers[operand.scan.name] << layout.RULE_SHIFT
        | flag << layout.FLAG_SHIFT
        | layout.CACHED * (operand.role == Role.CACHE)
    )
