"""Picks objects and `key: value` pairs out of lines, whatever lies around them."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nanprobe.check.keys import FRAGMENT_KEYS, NOT_GENERATED, POOLED

_OPENER = re.compile(
    r"""(?P<object>\{(?=\s*+(?:$|["'][^"'\\]{1,80}+["']\s*+:)))"""
    r"""|(?P<call>\b[A-Z]\w{0,60}+\((?=\s*+$|\w{1,60}+=))"""
    r"""|(?:["']|\b)(?P<key>\w{2,24}+)(?:["']\s?:\s*+|:\s*+|=)"""
    r"""(?=["'\[{]|[A-Z]\w{0,60}+\(|!{4,}+(?:$|[,.])|-?\d|(?:null|None|nan|NaN|length|stop)\b)"""
)
# A line that an indented value could hold. Any other means that the value was cut off.
_CONTINUATION = re.compile(r"""[\s"'\]})]|[\[{]?\s*+$|(?:-?[\d.]++|null|NaN),?\s*+$""")
_DECODER = json.JSONDecoder(strict=False)
CLASS = "__class__"  # the key that holds `Name`, in the dict made of `Name(key=value)`
_TOKEN = re.compile(
    r"""\s*+(?:(?P<quote>["'])(?P<string>(?:[^"'\\]++|\\.|(?!(?P=quote))["'])*+)(?P<end>["'])?"""
    r"""|(?P<word>[^\s"'{}\[\](),:=]++)(?P<call>\()?|(?P<mark>.))"""
)
_WORDS = {"null": None, "None": None, "true": True, "True": True, "false": False, "False": False}
_NOTHING = object()
_MAX_DEPTH = 64
_MAX_HELD_CHARACTERS = 1 << 20
_MAX_NAME = 256
_NAMES = ("id", "request_id", "index", "role", "type")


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

    def feed(self, text: str, is_cut: bool, *, is_log: bool) -> str:
        """Read more text, and return the part of it that belongs to no value."""
        self._was_cut = is_cut
        outside: list[str] = []
        position, may_be_json = 0, True
        while True:
            if self._builder:
                position = self._builder.feed(text, position, is_cut)
                if not self._builder.is_done:
                    return "".join(outside)
                self._deliver(self._builder.value)
            openers = (each for each in _OPENER.finditer(text, position) if _is_read(each, is_log))
            if not (opener := next(openers, None)):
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
        if self._builder:
            self._builder.close()
            self._deliver(self._builder.value)
        self._end_pairs()

    def _end_pairs(self) -> None:
        pairs, self._pairs = self._pairs, {}
        if pairs:
            self._take(pairs, True)

    def _deliver(self, value: Any) -> None:
        self._builder = None
        if self._key is None or self._key in self._pairs:
            self._end_pairs()
        if self._key is None:
            self._take(value, True)
        else:
            self._pairs[self._key] = value

    def _spill(self, value: Any) -> None:
        self._take(value if self._key is None else self._pairs | {self._key: value}, False)


def _is_read(opener: re.Match[str], is_log: bool) -> bool:
    """In a log, any key's string is read. Elsewhere, an unknown key may be a part of a reply."""
    key = (opener["key"] or "").lower()
    is_string = is_log and opener.string.startswith(("'", '"', "['", '["'), opener.end())
    is_known = key in FRAGMENT_KEYS or POOLED.fullmatch(key) or NOT_GENERATED.search(key)
    return bool(not key or is_string or is_known)


@dataclass
class _Frame:
    container: dict[str, Any] | list[Any]
    key: str | None = None


class ValueBuilder:
    """Reads one value. A huge one goes to `spill` in parts, each under the same keys and ids."""

    def __init__(self, spill: Callable[[Any], None]) -> None:
        self.value: Any = None
        self.is_done = False
        self._spill = spill
        self._frames: list[_Frame] = []
        self._scalar: Any = _NOTHING  # a key or a value: the next mark tells which
        self._too_deep = 0
        self._held = 0
        self._open_quote = ""

    def feed(self, text: str, position: int, is_cut: bool) -> int:
        """Read on from `position`. Return where the value ends, or the length of `text`."""
        quote, self._open_quote = self._open_quote, ""
        if quote or self._held > _MAX_HELD_CHARACTERS:
            self._make_room()
        text, start = quote + text, position
        while not self.is_done and (token := _TOKEN.match(text, position)):
            position = token.end()
            if token["mark"]:
                self._mark(token["mark"])
            elif token["call"]:
                self._open({CLASS: token["word"]})
            elif token["word"]:
                self._hold(_literal(token["word"]))
            else:
                self._hold(_unescape(token["string"]))
                if is_cut and not token["end"]:
                    self._open_quote = token["quote"]
            if not self._frames and not self._open_quote:
                self.close()
        self._held += position - start
        return (position if self.is_done else len(text)) - len(quote)

    def close(self) -> None:
        self._place_scalar()
        self.is_done = True

    def _mark(self, mark: str) -> None:
        if mark in "{[(":
            self._open({} if mark == "{" else [])
        elif mark in ":=":
            if self._frames and self._scalar is not _NOTHING and not self._too_deep:
                self._frames[-1].key = str(self._scalar)
            self._scalar = _NOTHING
        else:
            self._place_scalar()
            if self._too_deep:
                self._too_deep -= mark in "}])"
            elif self._frames and mark in "}])":
                self._frames.pop()
            elif self._frames:
                self._frames[-1].key = None

    def _open(self, container: dict[str, Any] | list[Any]) -> None:
        self._place_scalar()
        if len(self._frames) == _MAX_DEPTH:
            self._too_deep += 1
        else:
            self._place(container)
            self._frames.append(_Frame(container))

    def _hold(self, scalar: Any) -> None:
        self._place_scalar()
        self._scalar = scalar

    def _place_scalar(self) -> None:
        if self._scalar is not _NOTHING and not self._too_deep:
            self._place(self._scalar)
        self._scalar = _NOTHING

    def _place(self, value: Any) -> None:
        if not self._frames:
            self.value = value
        elif isinstance((frame := self._frames[-1]).container, list):
            frame.container.append(value)
        elif frame.key is not None or isinstance(value, list):  # as in tensor([nan])
            frame.container.setdefault(frame.key or "", value)

    def _make_room(self) -> None:
        self._place_scalar()
        self._spill(self.value)
        frames, self._frames, self._held = self._frames, [], 0
        for frame in frames:
            self._open(_names_of(frame))
            self._frames[-1].key = frame.key


def _names_of(frame: _Frame) -> dict[str, Any] | list[Any]:
    """Copy the keys, such as the id, that tell which reply the rest of a container is in."""
    if isinstance(frame.container, list):
        return []
    names = {key: frame.container.get(key) for key in {CLASS, *_NAMES} - {frame.key}}
    return {k: n for k, n in names.items() if isinstance(n, str | int) and len(str(n)) <= _MAX_NAME}


def _literal(word: str) -> Any:
    if word in _WORDS:
        return _WORDS[word]
    with contextlib.suppress(ValueError):
        return int(word) if word.isdecimal() and len(word) < 20 else float(word)
    return word


def _unescape(text: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(f'"{text}"', strict=False)) if "\\" in text else text
    text = re.sub(r"\\(?:([\\nrtxuU])|(?=.))", lambda each: each[0] if each[1] else "", text)
    return text.encode("latin-1", "backslashreplace").decode("unicode_escape", "ignore")
