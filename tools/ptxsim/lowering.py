"""What each PTX instruction means, in the machine's instructions.

Only the integer instructions that Triton has been seen to emit are here. Each is matched with all
of its modifiers, so that one with a new modifier is unknown, and is not run as something else.
"""

from collections.abc import Iterator, Mapping

from ptxsim.instruction import WORD, ZERO, Instruction, Op, Type
from ptxsim.ptx import Function, Statement
from ptxsim.symbols import Symbols, split_address

_TYPES = {f"{kind}{bits}": Type(bits, kind == "s") for kind in "bus" for bits in (8, 16, 32, 64)}
_TYPES["pred"] = Type(1)
_COMBINING = {name: Op[name.upper()] for name in ("add", "min", "max", "and", "or", "xor")}
_BINARY = _COMBINING | {name: Op[name.upper()] for name in ("sub", "div", "rem", "shl", "shr")}
_COMPARISONS = {"eq": Op.EQ, "ne": Op.NE, "lt": Op.LT, "le": Op.LE}
_MIRRORED = {"gt": Op.LT, "ge": Op.LE}
# The machine's memory is sequentially consistent, and has no cache.
_ORDERINGS = {"relaxed", "acquire", "release", "acq_rel", "gpu"}
_SPACES = {"global": False, "shared": True, "shared::cta": True}
_RETURN_ADDRESS, _RESULT = "return address", "func_retval0"

Instructions = Iterator[Instruction]


class Lowering:
    """Raises KeyError or ValueError on what it does not know."""

    def __init__(self, symbols: Symbols, functions: Mapping[str, Function]) -> None:
        self._symbols, self._functions = symbols, functions

    def lower(self, statement: Statement, place: int) -> Instructions:
        """`place` is where the first of the instructions will lie."""
        symbols, operands = self._symbols, statement.operands
        match [part for part in statement.opcode.split(".") if part not in _ORDERINGS], operands:
            case ["bra"] | ["bra", "uni"], [label]:
                yield Instruction(Op.JUMP, sources=[symbols.constant(label)])
            case ["call", "uni"], _:
                yield from self._call(operands, place)
            case ["ret"], [] if self._functions[symbols.function].is_entry:
                yield Instruction(Op.EXIT)
            case ["ret"], []:
                yield Instruction(Op.JUMP, sources=[symbols.register(_RETURN_ADDRESS)])
            case ["bar", "sync"], ["0"]:
                yield Instruction(Op.BARRIER)
            case ["griddepcontrol", "wait" | "launch_dependents"], []:
                pass  # one launch ends before the next starts
            case ["shfl", "sync", "bfly", "b32"], [target, value, lane, "31", members]:
                yield self._plain(Op.BUTTERFLY, [target, value, lane, members], Type(32))
            case ["redux", "sync", name, kind], [target, value, members]:
                reduction = self._plain(Op.REDUCE, [target, value, "0", members], _TYPES[kind])
                reduction.combine = _COMBINING[name]
                yield reduction
            case ["ld" | "st" as name, "param", *_, kind] as parts, _ if _is_vector(parts[2:-1]):
                yield from self._parameter(name, _TYPES[kind], operands)
            case ["ld" | "st" | "atom" as name, space, *rest, kind], _:
                yield self._access(name, _SPACES[space], rest, _TYPES[kind], operands)
            case ["mov", kind], [target, source] if "{" in target + source:
                yield from self._repack(_TYPES[kind], target, source)
            case ["max" | "min" as name, "u16x2" | "s16x2" as pair], [_, _, _]:
                yield from self._in_halves(_BINARY[name], _TYPES[pair[:3]], operands)
            case [*name, kind], _:
                yield from self._arithmetic(name, _TYPES[kind], operands)

    def _plain(
        self, op: Op, operands: list[str], given: Type, result: Type | None = None
    ) -> Instruction:
        target, *sources = map(self._symbols.operand, operands)
        return Instruction(op, [target], sources, given, result)

    def _arithmetic(self, name: list[str], kind: Type, operands: list[str]) -> Instructions:
        plain, wide = self._plain, Type(2 * kind.bits, kind.is_signed)
        match name, operands:
            case ["mov"], [target, source]:
                yield plain(Op.SECOND, [target, "0", source], kind)
            case ["cvt", result], [target, source]:
                yield plain(Op.SECOND, [target, "0", source], kind, _TYPES[result])
            case ["neg"], [target, source]:
                yield plain(Op.SUB, [target, "0", source], kind)
            case ["not"], [target, source]:
                yield plain(Op.XOR, [target, "-1", source], kind)
            case ["selp"], [_, _, _, _]:
                yield plain(Op.SELECT, operands, kind)
            case ["setp", how], [target, left, right] if how in _MIRRORED:
                yield plain(_MIRRORED[how], [target, right, left], kind, Type(1))
            case ["setp", how], [_, _, _]:
                yield plain(_COMPARISONS[how], operands, kind, Type(1))
            case ["mul", "lo" | "wide" as part], [_, _, _]:
                yield plain(Op.MUL, operands, kind, wide if part == "wide" else kind)
            case ["mad", "lo" | "wide" as part], [target, left, right, addend]:
                product = wide if part == "wide" else kind
                yield plain(Op.MUL, ["_", left, right], kind, product)
                yield plain(Op.ADD, [target, "_", addend], product)
            case ["bfe"], [target, source, start, length] if (
                0 < int(length) <= kind.bits - int(start)
            ):
                field = Type(int(length), kind.is_signed)
                yield plain(Op.SHR, [target, source, start], kind, field)
            case [binary], [_, _, _]:
                yield plain(_BINARY[binary], operands, kind)
            case _:
                raise ValueError

    def _in_halves(self, op: Op, half: Type, operands: list[str]) -> Instructions:
        target, *sources = map(self._symbols.operand, operands)
        halves = [self._symbols.register(name) for name in ("left half", "right half")]
        for shift in (0, half.bits):
            for own, source in zip(halves, sources, strict=True):
                yield self._extract(own, source, shift, half)
            yield Instruction(op, halves[:1], halves, half)
            yield from self._insert(target, halves[0], shift, half)

    def _access(
        self, name: str, is_shared: bool, modifiers: list[str], kind: Type, operands: list[str]
    ) -> Instruction:
        symbols = self._symbols
        data, address, *values = operands[::-1] if name == "st" else operands
        base, offset = split_address(address)
        sources = [symbols.operand(base), symbols.operand(str(offset))]
        access = Instruction(Op.ATOMIC, symbols.operands(data), sources, kind, is_shared=is_shared)
        match name, modifiers, [symbols.operand(value) for value in values]:
            case "ld" | "st", _, [] if _is_vector(modifiers):
                access.op = Op.LOAD if name == "ld" else Op.STORE
            case "atom", ["cas"], [expected, value]:
                access.op, access.data = Op.SWAP_IF, [*access.data, value]
                sources.append(expected)
            case "atom", [how], [value]:
                access.combine = Op.SECOND if how == "exch" else _COMBINING[how]
                sources.append(value)
            case _:
                raise ValueError
        return access

    def _repack(self, kind: Type, target: str, source: str) -> Instructions:
        """Between one register and several narrower ones, the lowest first."""
        targets, sources = self._symbols.operands(target), self._symbols.operands(source)
        part = Type(kind.bits // max(len(targets), len(sources)))
        for index, each in enumerate(targets if len(targets) > 1 else sources):
            if len(targets) > 1:
                yield self._extract(each, sources[0], index * part.bits, part)
            else:
                yield from self._insert(targets[0], each, index * part.bits, part)

    def _extract(self, target: int, word: int, shift: int, kind: Type) -> Instruction:
        return Instruction(Op.SHR, [target], [word, self._symbols.constant(shift)], WORD, kind)

    def _insert(self, word: int, value: int, shift: int, kind: Type) -> Instructions:
        constant, spare = self._symbols.constant, self._symbols.register("spare")
        others = ~(((1 << kind.bits) - 1) << shift) % 2**64
        yield Instruction(Op.SHL, [spare], [value, constant(shift)], Type(kind.bits), WORD)
        yield Instruction(Op.AND, [word], [word, constant(others)])
        yield Instruction(Op.OR, [word], [word, spare])

    def _parameter(self, name: str, kind: Type, operands: list[str]) -> Instructions:
        """A parameter lies in registers, one for each 8 bytes. The entry's are constants."""
        symbols, function = self._symbols, self._functions[self._symbols.function]
        data, address = operands if name == "ld" else operands[::-1]
        base, offset = split_address(address)
        for index, each in enumerate(symbols.operands(data)):
            number, shift = divmod(8 * offset + index * kind.bits, 64)
            if function.is_entry and base in function.parameters:
                if name == "st" or number:
                    raise ValueError
                word = symbols.constant(base)
            else:
                word = symbols.register((base, number))
            if name == "ld":
                yield self._extract(each, word, shift, kind)
            else:
                yield from self._insert(word, each, shift, kind)

    def _call(self, operands: list[str], place: int) -> Instructions:
        *results, name, arguments = operands
        symbols, callee = self._symbols, self._functions[name]

        def copy(target: int, source: int) -> Instruction:
            return Instruction(Op.SECOND, [target], [ZERO, source])

        given = arguments.strip("()").replace(",", " ").split()
        before = [
            copy(symbols.register((parameter, word), name), symbols.register((argument, word)))
            for argument, (parameter, size) in zip(given, callee.parameters.items(), strict=True)
            for word in range(-(-size // 8))
        ]
        yield from before
        back = symbols.constant(place + len(before) + 2)
        yield copy(symbols.register(_RETURN_ADDRESS, name), back)
        yield Instruction(Op.JUMP, sources=[symbols.constant(name)])
        for result in results:
            for word in range(-(-callee.result_bytes // 8)):
                target = symbols.register((result.strip("()"), word))
                yield copy(target, symbols.register((_RESULT, word), name))


def _is_vector(modifiers: list[str]) -> bool:
    """Whether they only give the length of a vector, if anything."""
    return modifiers in ([], ["v2"], ["v4"])
