"""Names a probe's operands, and says how each is scanned and kept."""

from collections.abc import Iterable
from dataclasses import dataclass

from nanprobe.device import layout


@dataclass(frozen=True)
class Operand:
    """One tensor of a watched call. Axis 0 is the row; for HEADS and KEYS, axis 1 is the head."""

    name: str
    role: str  # as in a snapshot: output, input, cache, index or inner
    keep: int = layout.ROWS
    rule: int = layout.UNSCANNED


class OperandTable:
    """Gives each operand an integer code, since only integers go to the device and come back."""

    def __init__(self, operands: Iterable[Operand]) -> None:
        self._operands = tuple(operands)
        self.codes = {each.name: _code(index, each) for index, each in enumerate(self._operands)}

    def decode(self, meta: int) -> Operand:
        return self._operands[meta >> layout.NAME_SHIFT]


def field(meta: int, shift: int) -> int:
    """One four-bit field of a code or a META word."""
    return meta >> shift & 15


def _code(index: int, operand: Operand) -> int:
    flag = layout.BAD_OUTPUT if operand.role == "output" else layout.BAD_INPUT
    return (
        index << layout.NAME_SHIFT
        | operand.keep << layout.KEEP_SHIFT
        | operand.rule << layout.RULE_SHIFT
        | flag << layout.FLAG_SHIFT
    )
