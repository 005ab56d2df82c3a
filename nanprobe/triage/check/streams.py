"""Joins the chunks of each reply, also where several streams are interleaved."""

from collections.abc import Callable
from typing import Any

from nanprobe.triage.check.reply import Reply
from nanprobe.triage.check.shapes import Place, Walk, reply_id_of

_OPEN_REPLIES = 512
_Key = tuple[str | None, int]


class Streams:
    """Gives each reply to `done` when it ends, or when too many others have begun since."""

    def __init__(self, done: Callable[[Reply], None], other: Callable[[str, str], None]) -> None:
        self.line = 0
        self.last_ended: str | None = None
        self._done = done
        self._walk = Walk(self._reply_at, other)
        self._open: dict[_Key, Reply] = {}
        self._touched: set[_Key] = set()
        self._announced: str | None = None

    def take(self, value: Any, reply_id: str | None, *, more_follows: bool) -> None:
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and kind.startswith(("response.", "message_", "content_block_")):
            self._take_event(kind, value)
            more_follows = True
        else:
            self._walk.visit("", value, Place(reply_id))
        touched, self._touched = self._touched, set()
        for key in sorted(touched & self._open.keys(), key=lambda key: key[1]):
            reply = self._open[key]
            if reply.ending.reason or (reply.has_text and not (reply.id or more_follows)):
                self.last_ended = reply.id
                self._done(self._open.pop(key))

    def forget(self, reply_id: str | None) -> None:
        """The whole of this reply is about to be repeated."""
        self._open.pop((reply_id, 0), None)

    def close(self) -> None:
        while self._open:
            self._close_oldest()

    def _take_event(self, kind: str, event: dict[str, Any]) -> None:
        """In the Responses and Messages APIs, only a stream's first event need have its id."""
        whole = event.get("response") or event.get("message")
        if isinstance(whole, dict):
            self._announced = reply_id_of(whole, None)
            if whole.get("output"):
                self.forget(self._announced)
        if not kind.endswith((".done", ".added")):  # these repeat the deltas
            self._walk.visit("", event, Place(self._announced))

    def _reply_at(self, place: Place) -> Reply:
        key = place.reply_id, place.choice
        reply = self._open.pop(key, None) or Reply(place.reply_id, self.line)
        self._open[key] = reply
        self._touched.add(key)
        if len(self._open) > _OPEN_REPLIES:
            self._close_oldest()
        reply.choices = max(reply.choices, place.choices)
        if place.tokens:
            reply.ending = reply.ending._replace(tokens=place.tokens)
        return reply

    def _close_oldest(self) -> None:
        self._done(self._open.pop(next(iter(self._open))))
