"""The parts of a document, which Markdown and HTML each render in their own way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nanprobe.text import clipped

_PLAIN = re.compile(r"(?!GH-\d)[A-Z0-9]+(?:['/-][A-Z0-9]+)*|\d[\d,.]*(?:e[+-]?\d+|%)?", re.I | re.A)
_BEFORE_SOURCE = re.compile(r"\.py:\d+: (?=\S)")  # what follows is a line of that file
_WORD = re.compile(r"\[[\d, ]+\]\S*|\S+")  # a shape counts as one


class Code(str):
    """A name or an id, to be shown whole and exactly."""


@dataclass(frozen=True)
class Prose:
    text: str
    strong: bool = False


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Facts:
    pairs: Sequence[tuple[str, object]]


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    marked: Sequence[bool] = ()  # the rows that matter, if only some do

    def is_numeric(self, column: int) -> bool:
        return all(type(row[column]) is int for row in self.rows)


@dataclass(frozen=True)
class Commands:
    lines: Sequence[str]


Block = Prose | Bullets | Facts | Table | Commands


def spans(value: object, length: int) -> list[tuple[str, bool]]:
    """Split a value into pieces of text, and say whether each is code.

    Everything but ordinary words and numbers is code. So nothing that a user wrote can be read as a
    mention, a link or markup.
    """
    if type(value) is int:
        return [(f"{value:,}", False)]
    text = clipped(value, length)
    if isinstance(value, Code):
        return [(text, True)] if text.strip() else []
    if source := _BEFORE_SOURCE.search(text):
        return [
            *spans(text[: source.end() - 1], length),
            (" ", False),
            (text[source.end() :], True),
        ]
    found: list[tuple[str, bool]] = []
    for word in _WORD.findall(text):
        opened = word.lstrip("(")
        core = opened.rstrip(").,;:")
        if core.count("(") > core.count(")") and opened[len(core) :].startswith(")"):
            core += ")"  # of a call
        if not core or _PLAIN.fullmatch(core):
            _extend(found, f" {word}", False)
            continue
        gap = " " + word[: len(word) - len(opened)]
        _extend(found, gap, gap == " " and bool(found) and found[-1][1])
        _extend(found, core, True)
        _extend(found, opened[len(core) :], False)
    if found:
        found[0] = found[0][0].lstrip(), False
    return [span for span in found if span[0]]


def _extend(found: list[tuple[str, bool]], text: str, is_code: bool) -> None:
    if found and found[-1][1] == is_code:
        found[-1] = found[-1][0] + text, is_code
    elif text:
        found.append((text, is_code))
