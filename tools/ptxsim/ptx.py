"""Splits PTX, as Triton writes it, into functions and their statements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s+(?:\((?P<result>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)[^;{]*\{\n(?P<body>.*?)^\}",
    re.DOTALL | re.MULTILINE,
)
_INLINE = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
# A line of source, a label, a scope's brace, or anything up to a semicolon.
_PIECE = re.compile(r"\.loc\s+(\d+)\s+(\d+).*|([\w$]+):(?!:)|[{}]|([^\s;][^;]*);")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+")
# Registers and a call's parameters need no declaring here, and a pragma is only a hint.
_IGNORED = (".reg", ".param", ".pragma")


@dataclass(frozen=True)
class Statement:
    opcode: str
    operands: list[str]
    guard: str | None
    is_negated: bool
    line: str  # of the kernel's source


@dataclass(frozen=True)
class Function:
    name: str
    is_entry: bool
    parameters: dict[str, int]  # each one's bytes
    result_bytes: int
    body: list[Statement | str]  # a string is a label


def parse(ptx: str) -> list[Function]:
    paths = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)
    files = {number: PurePath(path).name for number, path in paths}
    # LLVM counts each line of inline assembly as a further line of the source.
    ptx = _INLINE.sub(lambda block: re.sub(r"\.loc\s.*", "", block[0]), ptx)
    return [
        Function(
            found["name"],
            found["kind"] == "entry",
            dict(map(_parameter, filter(str.strip, found["parameters"].split(",")))),
            _parameter(found["result"])[1] if found["result"] else 0,
            list(_body(found["body"], files)),
        )
        for found in _FUNCTION.finditer(re.sub(r"//.*", "", ptx))
    ]


def _parameter(declaration: str) -> tuple[str, int]:
    name, _, count = declaration.split()[-1].rstrip("]").partition("[")
    [bits] = re.findall(r"\.[busf](\d+)\b", declaration)
    return name, int(bits) // 8 * int(count or 1)


def _body(text: str, files: dict[str, str]) -> Iterator[Statement | str]:
    line = "an unknown line"
    for file, number, label, statement in _PIECE.findall(text):
        if file:
            line = f"{files[file]}:{number}"
        elif label:
            yield label
        elif statement and not statement.startswith(_IGNORED):
            [(negation, guard, opcode, operands)] = _STATEMENT.findall(statement)
            yield Statement(opcode, _OPERAND.findall(operands), guard or None, bool(negation), line)
