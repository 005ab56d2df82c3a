"""The machine's instructions, as machine/instruction.hpp reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

SPECIAL = ("%tid.x", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"))
ZERO = ~0  # the first constant


class Op(IntEnum):
    ADD = 0
    SUB = auto()
    MUL = auto()
    DIV = auto()
    REM = auto()
    MIN = auto()
    MAX = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    SECOND = auto()  # of two operands
    SELECT = auto()
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    SWAP_IF = auto()  # its data are the old value's register and the new value
    JUMP = auto()
    EXIT = auto()
    # From here on, a warp's lanes must arrive together.
    BARRIER = auto()
    BUTTERFLY = auto()
    REDUCE = auto()


class Type(NamedTuple):
    bits: int
    is_signed: bool = False


WORD = Type(64)


@dataclass(slots=True)
class Instruction:
    """An operand is a register's number, or the complement of a constant's."""

    op: Op
    data: Sequence[int] = ()  # the registers that are written, or stored
    sources: Sequence[int] = ()
    given: Type = WORD
    result: Type | None = None  # by default the same
    combine: Op = Op.ADD
    is_shared: bool = False
    guard: int = ZERO  # a constant stands for none
    is_negated: bool = False
    line: str = ""  # of the kernel's source

    def words(self) -> list[int]:
        return [
            *(self.op, self.combine, *self.given, *(self.result or self.given)),
            *(self.guard, self.is_negated, self.is_shared, len(self.data)),
            *[*self.data, *[ZERO] * 4][:4],
            *[*self.sources, *[ZERO] * 3][:3],
        ]
