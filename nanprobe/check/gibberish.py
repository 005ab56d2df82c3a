"""Notices text whose pieces follow each other as they do in no language, code or table.

A text is cut into shapes: a common word, a word in some script or case, a number, a mark. Each
sequence of up to three shapes has a weight, which `tools/gibberish` fitted. A sequence counts once
in a window, because a list or a table repeats a few odd ones, and gibberish has ever new ones.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from importlib import resources
from itertools import pairwise

from nanprobe.check.symptoms import Sign

WINDOW = 128  # shapes
LIMIT = 1000
_ROWS = json.loads(resources.files(__package__).joinpath("gibberish.json").read_bytes())
_WEIGHTS = {tuple(sequence): weight for weight, *sequence in _ROWS}
_PIECE = re.compile(r"( ?)(?:([A-Z]?[a-z]++|[A-Z]++|\d++)|(\s\s?)\s*+|(\0\w+;|.)(\4?)\4*+)")
_COMMON = re.compile(
    "(?i)a|all|an|and|are|as|at|be|but|by|can|do|for|from|has|have|he|i|if|in|is|it|its|more|my|no"
    "|not|of|on|or|s|so|t|that|the|their|they|this|to|was|we|when|which|will|with|would|you|your"
)


@functools.lru_cache(1 << 14)
def _script(character: str) -> str:
    """Stand for a character by its script, unless it carries Chinese or Japanese grammar."""
    kind, name = unicodedata.category(character), unicodedata.name(character, "?").split()[0]
    if kind in ("Mn", "Mc", "Lm"):
        return ""  # part of the letter before
    if name == "LATIN":
        return "X" if kind == "Lu" else "x"
    if character in "的了是在和のはをに\uff0c\u3002\u3001\uff08\uff09\ufffd":
        return character
    return f"\0{name.replace('-', '') if kind[0] == 'L' else kind};"


@functools.lru_cache(1 << 14)
def _shape(piece: tuple[str, ...]) -> str:
    space, word, blank, other, again = piece
    if not _COMMON.fullmatch(word):
        ending = re.findall(r"(?<=..[a-z])(?:ing|ed|ly|s)$", word)
        word = re.sub("[A-Z]", "X", re.sub("[a-z]", "x", re.sub("[0-9]", "0", word[:4])))
        word += "".join(ending)
    return space + word + blank + other.strip("\0;") + "+" * bool(again)


def shapes(text: str) -> list[str]:
    text = re.sub(r"[^\x01-\x7f]", lambda each: _script(each[0]), text.strip().replace("\r", ""))
    return list(map(_shape, _PIECE.findall(text)))


def windows(found: list[str]) -> Iterator[set[tuple[str, ...]]]:
    for end in range(len(found), min(len(found), WINDOW // 2 + 1) - 1, -WINDOW // 2):
        part = found[max(end - WINDOW, 0) : end]
        yield {*zip(part), *pairwise(part), *zip(part, part[1:], part[2:], strict=False)}


def score(found: list[str], weights: Mapping[tuple[str, ...], float]) -> float:
    return max(sum(filter(None, map(weights.get, each))) for each in windows(found))


def signs(text: str) -> list[Sign]:
    is_odd = score(shapes(text), _WEIGHTS) > LIMIT
    return [Sign("gibberish", "possible", "Words and marks are jumbled.")] if is_odd else []
