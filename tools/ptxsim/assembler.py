"""Turns a kernel's PTX into the tables that the machine runs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ptxsim.errors import UnknownInstructionError
from ptxsim.instruction import Instruction
from ptxsim.lowering import Lowering
from ptxsim.ptx import Statement, parse
from ptxsim.symbols import Symbols


@dataclass(frozen=True)
class Code:
    name: str
    instructions: NDArray[np.int32]
    lines: list[str]  # for each instruction, its place in the kernel's source
    registers: int
    constants: list[int | str]  # a string names one of the parameters
    parameters: dict[str, int]  # each one's bytes


def assemble(ptx: str) -> Code:
    """Every instruction must be known, also on a path that no launch takes."""
    functions = sorted(parse(ptx), key=lambda function: not function.is_entry)
    symbols = Symbols()
    lowering = Lowering(symbols, {function.name: function for function in functions})
    code: list[Instruction] = []
    places: dict[int | str, int] = {}
    for function in functions:
        symbols.function, places[function.name] = function.name, len(code)
        for statement in function.body:
            if isinstance(statement, str):
                places[statement] = len(code)
            else:
                code += _lower(statement, lowering, symbols, len(code))
    return Code(
        functions[0].name,
        np.array([instruction.words() for instruction in code], np.int32),
        [instruction.line for instruction in code],
        len(symbols.registers),
        [places.get(value, value) for value in symbols.constants],
        functions[0].parameters,
    )


def _lower(
    statement: Statement, lowering: Lowering, symbols: Symbols, place: int
) -> list[Instruction]:
    try:
        instructions = list(lowering.lower(statement, place))
        for instruction in instructions:
            instruction.line = statement.line
            if statement.guard:
                instruction.guard = symbols.operand(statement.guard)
                instruction.is_negated = statement.is_negated
    except (KeyError, ValueError):
        raise UnknownInstructionError(
            f"The simulator does not know `{statement.opcode} {', '.join(statement.operands)}`, "
            f"from {statement.line}. Add it to tools/ptxsim/lowering.py."
        ) from None
    return instructions
