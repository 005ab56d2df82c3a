"""Picks objects and `key: value` pairs out of lines, whatever lies around them."""

import json
import re
from collections.abc import Callable
from typing import Any

from nanprobe.triage.check.keys import FRAGMENT_KEYS
from nanprobe.triage.check.values import ValueBuilder

_OPENER = re.compile(
    r"""(?P<object>\{(?=\s*+(?:$|["'][^"'\\]{1,80}+["']\s*+:)))"""
    r"""|(?P<call>\b[A-Z]\w{0,60}+\((?=\s*+$|\w{1,60}+=))"""
    r"""|(?:["']|\b)(?P<key>\w{2,24}+)(?:["']\s?:\s*+|:\s*+|=)"""
    r"""(?=["'\[{]|[A-Z]\w{0,60}+\(|!{4,}+(?:$|[,.])|-?\d|(?:null|None|nan|NaN|length|stop)\b)"""
)
# A line that an indented value could hold. Any other means that the value was cut off.
_CONTINUATION = re.compile(r"""[\s"'\]})]|[\[{]?\s*+$|(?:-?[\d.]++|null|NaN),?\s*+$""")
_DECODER = json.JSONDecoder(strict=False)


class Documents:
    """Calls `take(value, is_whole)` for each object, and for each run of pairs as one dict."""

    def __init__(self, take: Callable[[Any, bool], None]) -> None:
        self._take = take
        self._builder: ValueBuilder | None = None
        self._key: str | None = None  # of the value that is being built, if it is in a pair
        self._pairs: dict[str, Any] = {}
        self._was_cut = False

    def goes_on_in(self, text: str) -> bool:
        return self._was_cut or bool((self._builder or self._pairs) and _CONTINUATION.match(text))

    def feed(self, text: str, is_cut: bool) -> str:
        """Returns the text that is part of no value."""
        self._was_cut = is_cut
        outside: list[str] = []
        position, may_be_json = 0, True
        while True:
            if self._builder:
                position = self._builder.feed(text, position, is_cut)
                if not self._builder.is_done:
                    return "".join(outside)
                self._end_value()
            if not (opener := _next_opener(text, position)):
                return "".join(outside) + text[position:]
            outside.append(text[position : opener.start()])
            self._key = opener["key"] and opener["key"].lower()
            position = opener.end() if self._key else opener.start()
            if may_be_json and text.startswith(('{"', "[{"), position):
                try:  # many times faster, and most lines pass
                    value, position = _DECODER.raw_decode(text, position)
                except (ValueError, RecursionError):
                    may_be_json = False  # each failure costs a pass over the line
                else:
                    self._deliver(value)
                    continue
            self._builder = ValueBuilder(self._spill)

    def flush(self) -> None:
        self._end_value()
        self._end_pairs()

    def _end_value(self) -> None:
        builder, self._builder = self._builder, None
        if builder:
            builder.close()
            self._deliver(builder.value)

    def _end_pairs(self) -> None:
        pairs, self._pairs = self._pairs, {}
        if pairs:
            self._take(pairs, True)

    def _deliver(self, value: Any) -> None:
        if self._key is None or self._key in self._pairs:
            self._end_pairs()
        if self._key is None:
            self._take(value, True)
        else:
            self._pairs[self._key] = value

    def _spill(self, value: Any) -> None:
        self._take(value if self._key is None else self._pairs | {self._key: value}, False)


def _next_opener(text: str, position: int) -> re.Match[str] | None:
    for opener in _OPENER.finditer(text, position):
        if not opener["key"] or opener["key"].lower() in FRAGMENT_KEYS:
            return opener
    return None
