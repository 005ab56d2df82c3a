"""Sorts each line into replies, log lines, and text that was pasted bare."""

import re
from collections.abc import Callable
from typing import Any

from nanprobe.check import keys
from nanprobe.check.documents import Documents
from nanprobe.check.lines import Line, undecorated
from nanprobe.check.reply import Reply
from nanprobe.check.shapes import Streams

_LOG_LINE = re.compile(
    r".{0,80}?(?:\d\d:\d\d:\d\d|\b(?:INFO|WARNING|ERROR|DEBUG):|\(\w+ pid=\d+\))"
    r"|(?:data|event): ?[\w\[{]"
)
_LOGGED_REPLY = re.compile(
    r"Generated response (\S{1,512})(?: \(streaming (delta|complete)\))?(?: details)?: "
)
HEADER = re.compile(r"(?i)(?:< )?(?:HTTP/\d|x-request-id: *+(?P<id>\S+)|date: (?P<date>.+GMT))")
_TURN = re.compile(
    r"\s*+(?:(?P<sent>user|human|system|prompt|question|input)"
    r"|assistant|output|response|reply|answer|generated text)\s?:\s*+",
    re.IGNORECASE,
)
_MAX_NESTING = 2
OnReply = Callable[[Reply], None]
OnMessage = Callable[[str, str, int], None]  # the text to search, its whole line, and the number


class Reader:
    def __init__(self, on_reply: OnReply, on_message: OnMessage, nesting: int = 0) -> None:
        self._on_reply, self._on_message, self._nesting = on_reply, on_message, nesting
        self._streams = Streams(on_reply, self._other_string)
        self._documents = Documents(self._document)
        self._inner: Reader | None = None
        self._bare: Reply | None = None
        self._logged: re.Match[str] | None = None
        self._is_log = self._is_stream = self._is_prompt = False

    def feed(self, line: Line) -> None:
        if not self._documents.goes_on_in(line.text):
            self._documents.flush()
            self._begin(line)
        outside = self._documents.feed(line.text, line.is_cut, is_log=self._is_log)
        if not self._is_log:
            outside = self._paste(outside, line)
        self._on_message(outside, line.text, line.number)

    def close(self) -> None:
        self._documents.flush()
        self._streams.close()
        self._end_bare()
        if self._inner:
            self._inner.close()

    def _begin(self, line: Line) -> None:
        text = line.text
        self._streams.line = line.number
        self._is_stream = text.startswith("data:")
        self._is_log = bool(_LOG_LINE.match(text) or HEADER.match(text))
        self._logged = _LOGGED_REPLY.search(text, 0, 1024)

    def _document(self, value: Any, is_whole: bool) -> None:
        reply_id, part = self._logged.groups() if self._logged else (None, None)
        if part == "complete":
            if reply_id == self._streams.last_ended:
                return  # its deltas were logged too
            self._streams.forget(reply_id)
        self._streams.take(value, reply_id, more_follows=self._is_stream or not is_whole)

    def _other_string(self, key: str, text: str) -> None:
        if key not in keys.WRAPPED or self._nesting == _MAX_NESTING:
            self._on_message(text, text, self._streams.line)
            return
        self._inner = self._inner or Reader(self._on_reply, self._on_message, self._nesting + 1)
        for part in undecorated(text).splitlines():
            self._inner.feed(Line(self._streams.line, part, False))

    def _paste(self, text: str, line: Line) -> str:
        """Add text to the pasted reply and return it, unless it is labelled as a prompt."""
        if turn := _TURN.match(text):
            self._end_bare()
            self._is_prompt, text = bool(turn["sent"]), text[turn.end() :]
        elif not line.text.strip() or text != line.text:
            self._is_prompt = False
        if self._is_prompt:
            return "" if turn else text  # a traceback may follow a printed prompt
        if self._bare or text.strip(" \t[]{},"):
            self._bare = self._bare or Reply(None, line.number)
            self._bare.answer.add(text if line.is_cut else text + "\n")
        return text

    def _end_bare(self) -> None:
        bare, self._bare = self._bare, None
        if bare:
            self._on_reply(bare)
