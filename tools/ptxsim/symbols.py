"""Gives each register, parameter, label and number of a module its operand."""

import re
from collections.abc import Hashable

from ptxsim.instruction import SPECIAL

_NUMBER = re.compile(r"(-?(?:0x[0-9a-fA-F]+|0|[1-9]\d*))U?")
_REGISTER = re.compile(r"%(?:p|rs|r|rd)\d+|_")  # the last takes a result that is not wanted


class Symbols:
    """Triton has no recursion, so each function's registers can have one fixed place."""

    def __init__(self) -> None:
        self.registers: dict[Hashable, int] = {name: at for at, name in enumerate(SPECIAL)}
        # A name stands for a value that is known later: a label's place, or a launch's argument.
        self.constants: dict[int | str, int] = {0: 0}
        self.function = ""

    def constant(self, value: int | str) -> int:
        return ~self.constants.setdefault(value, len(self.constants))

    def register(self, name: Hashable, function: str | None = None) -> int:
        return self.registers.setdefault((function or self.function, name), len(self.registers))

    def operand(self, text: str) -> int:
        """Raises KeyError for anything else, such as a special register that the machine lacks."""
        if number := _NUMBER.fullmatch(text):
            return self.constant(int(number[1], 0) % 2**64)
        if text == "global_smem":
            return self.constant(0)
        return self.register(text) if _REGISTER.fullmatch(text) else self.registers[text]

    def operands(self, text: str) -> list[int]:
        """The parts of a vector, or one operand."""
        return [self.operand(part.strip()) for part in text.strip("{}").split(",")]


def split_address(text: str) -> tuple[str, int]:
    base, _, offset = text.strip("[]").partition("+")
    return base.strip(), int(offset or "0", 0)
