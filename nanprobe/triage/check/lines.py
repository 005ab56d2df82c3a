"""Turns a file, however it was saved, into lines of bounded length."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from nanprobe.errors import NanprobeError

_BLOCK = 1 << 18
_SAMPLE = 1 << 16
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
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
    """Without colours, a web page's no-break spaces, or the BOMs that joining files leaves."""
    text = text.replace("\xa0", " ")
    return _DECORATION.sub("", text) if "\x1b" in text or "\ufeff" in text else text


def _parts(number: int, line: str, *, is_cut: bool) -> Iterator[Line]:
    """A progress bar's carriage returns part a line, and editors do not count them."""
    *parts, last = undecorated(line).rstrip("\r").split("\r")
    for part in parts:
        yield Line(number, part, False)
    yield Line(number, last, is_cut)


def _encoding(sample: bytes, name: str) -> str:
    encoding = next((encoding for marks, encoding in _MARKS if sample.startswith(marks)), None)
    encoding = encoding or _unmarked_encoding(sample)
    text = sample.decode(encoding, "replace")
    if len(_CONTROL.findall(text)) * 50 > len(text):
        raise NanprobeError(
            f"{name} is not text. Give a reply or a server's log. If it is compressed, unpack it "
            "first; if it is an incident, use nanprobe show."
        )
    if len(sample) < _SAMPLE and not undecorated(text).strip():
        raise NanprobeError(f"{name} is empty. Give a reply or a server's log.")
    return encoding


def _unmarked_encoding(sample: bytes) -> str:
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) // 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    text = sample.decode(errors="surrogateescape")
    invalid = len(re.findall(r"[\udc80-\udcff]", text))
    # Read as UTF-8, a legacy code page turns into letters of many scripts, as gibberish does.
    is_legacy = 10 * invalid > len(re.findall(r"[^\x00-\x7f]", text))
    return "latin-1" if is_legacy else "utf-8"
