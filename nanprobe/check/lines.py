"""Turns a file, however it was saved, into lines of bounded length."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import charset_normalizer

from nanprobe.errors import NanprobeError

_BLOCK = 1 << 18
_SAMPLE = 1 << 16
# Only the wide encodings have many zeros. Their threshold is high, or gibberish would be refused.
_WIDE: dict[str, Any] = {
    "cp_isolation": ["utf_16", "utf_16_le", "utf_16_be", "utf_32"],
    "threshold": 9,
}
_NARROW: dict[str, Any] = {"cp_exclusion": ["ascii"]}  # what follows the sample may not be ASCII
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_DECORATION = re.compile(r"\x1b\[[0-?]{0,32}[ -/]{0,4}[@-~]|\ufeff")


class Line(NamedTuple):
    number: int
    text: str
    is_cut: bool  # too long to hold, so the next one goes on where this ends


def read_lines(file: BinaryIO, name: str) -> Iterator[Line]:
    block = file.read(_BLOCK)
    decoder = codecs.getincrementaldecoder(_encoding(block[:_SAMPLE], name))("replace")
    number, pending = 1, ""
    while block:
        *lines, pending = (pending + decoder.decode(block)).split("\n")
        for line in lines:
            yield from _parts(number, line, is_cut=False)
            number += 1
        if len(pending) > _BLOCK:
            # After a comma, only a string can be cut in two, and never inside an escape.
            cut = pending.rfind(",", _BLOCK // 2) + 1 or len(pending)
            yield from _parts(number, pending[:cut], is_cut=True)
            pending = pending[cut:]
        block = file.read(_BLOCK)
    yield from _parts(number, pending, is_cut=False)


def undecorated(text: str) -> str:
    """Remove colours, no-break spaces, and the BOMs that are left when files are joined."""
    text = text.replace("\xa0", " ")
    return _DECORATION.sub("", text) if "\x1b" in text or "\ufeff" in text else text


def _parts(number: int, line: str, *, is_cut: bool) -> Iterator[Line]:
    """Split a line at a progress bar's carriage returns. The parts keep its line number."""
    *parts, last = undecorated(line).rstrip("\r").split("\r")
    for part in parts:
        yield Line(number, part, False)
    yield Line(number, last, is_cut)


def _encoding(sample: bytes, name: str) -> str:
    # The sample may end inside a character. A space or a comma starts one in every encoding.
    ends = range(4, len(sample), 4)
    end = max([at for at in ends if sample[at] < ord("0")] or ends, default=None)
    hints = _WIDE if sample.count(0) > len(sample) // 8 else _NARROW
    guess = charset_normalizer.from_bytes(sample[:end], **hints).best()
    encoding = guess.encoding if guess else "utf-8"
    text = sample.decode(encoding, "replace")
    if len(_CONTROL.findall(text)) * 50 > len(text):
        raise NanprobeError(
            f"{name} is not text. Give a reply or a server's log. If it is compressed, unpack it "
            "first; if it is an incident, use nanprobe show."
        )
    if len(sample) < _SAMPLE and not undecorated(text).strip():
        raise NanprobeError(f"{name} is empty. Give a reply or a server's log.")
    return encoding
