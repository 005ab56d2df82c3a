"""Finds the generated text in the objects of any API, and joins each reply's streamed chunks."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from nanprobe.check import keys
from nanprobe.check.documents import CLASS
from nanprobe.check.reply import Reply

_MAX_DEPTH = 24
_MAX_ID = 512
_CALLERS = ("user", "system", "developer", "tool", "function", "human")
_LIMITS = ("length", "max_tokens", "max_output_tokens")
_STOPS = ("stop", "end_turn", "stop_sequence", "tool_calls", "tool_use")
_HOLDERS = (*keys.CHOICES, "output", "output_ids", "meta_info", "usage")
_OPEN_REPLIES = 512
_Key = tuple[str | None, int]


class Place(NamedTuple):
    reply_id: str | None = None
    choice: int = 0
    choices: int = 1
    tokens: int | None = None
    is_reasoning: bool = False
    depth: int = 0


class Walk:
    """Walks an object, and gives its text to the reply from `reply_at`, or else to `other`."""

    def __init__(self, reply_at: Callable[[Place], Reply], other: Callable[[str, str], None]):
        self._reply_at, self._other = reply_at, other

    def visit(self, key: str, value: Any, place: Place) -> None:
        if key in keys.NOT_GENERATED or place.depth > _MAX_DEPTH:
            return
        if isinstance(value, dict):
            self._object(key, value, place._replace(depth=place.depth + 1))
        elif isinstance(value, list):
            self._list(key, value, place._replace(depth=place.depth + 1))
        elif key in keys.LOGPROBS:
            with contextlib.suppress(ValueError, OverflowError):  # some exports quote numbers
                self._reply_at(place).add_logprob(None if value is None else float(value))
        elif key in keys.TOKEN_IDS:
            self._reply_at(place).add_token_id(is_zero=value in (0, "0"))
        elif isinstance(value, str):
            self._string(key, value, place)

    def _list(self, key: str, items: list[Any], place: Place) -> None:
        if key == "messages":  # a saved conversation: all but its last turn was a prompt
            items = items[-1:]
        for at, item in enumerate(items):
            if key == keys.SGLANG_LOGPROBS and isinstance(item, list) and len(item) > 1:
                self.visit("logprob", item[0], place)
            elif key in keys.CHOICES:
                index = item.get("index") if isinstance(item, dict) else None
                choice = index if type(index) is int else at
                self.visit(key, item, place._replace(choice=choice, choices=len(items)))
            else:
                self.visit(key, item, place)

    def _object(self, key: str, value: dict[str, Any], place: Place) -> None:
        if _was_sent(value):
            return
        place = place._replace(
            reply_id=reply_id_of(value, place.reply_id),
            tokens=_generated_tokens(value) or place.tokens,
            is_reasoning=place.is_reasoning or "reasoning" in str(value.get("type"))[:40],
        )
        if key in ("finish_reason", "incomplete_details"):  # SGLang's, and the Responses API's
            self._finish(value.get("type") or value.get("reason"), place)
        if value.get("tool_calls") or value.get("type") in ("tool_use", "function_call"):
            self._reply_at(place).has_other_output = True
        # Beside sampling parameters, text and token ids are the prompt.
        skipped = ("text", "token_ids") if "sampling_params" in value else ()
        for name, item in value.items():
            if name not in skipped and (item is not None or name == "logprob"):
                self.visit(name, item, place)

    def _string(self, key: str, text: str, place: Place) -> None:
        if key in keys.REASONING or (key in keys.ANSWER and place.is_reasoning):
            self._reply_at(place).reasoning.add(text)
        elif key in keys.ANSWER:
            self._reply_at(place).answer.add(text)
        elif key in keys.TOKENS:
            self._reply_at(place).add_token(text)
        elif key in keys.FINISH:
            self._finish(text, place)
        else:
            self._other(key, text)

    def _finish(self, reason: object, place: Place) -> None:
        if reason in _LIMITS or reason in _STOPS:
            reply = self._reply_at(place)
            reply.ending = reply.ending._replace(reason="length" if reason in _LIMITS else "stop")


def reply_id_of(value: dict[str, Any], outer: str | None) -> str | None:
    """Find the reply's own id. A batch's line and a reply's items have other ids."""
    if outer and not any(key in value for key in _HOLDERS):
        return outer
    holder = value["meta_info"] if isinstance(value.get("meta_info"), dict) else value
    names = (holder.get(key) for key in keys.IDS)
    return next((name for name in names if isinstance(name, str) and len(name) <= _MAX_ID), outer)


def _was_sent(value: dict[str, Any]) -> bool:
    kind = value.get(CLASS)
    is_request = isinstance(kind, str) and kind.endswith(("Input", "Request", "Params"))
    return is_request or value.get("role") in _CALLERS


def _generated_tokens(value: dict[str, Any]) -> int | None:
    """Read the count of tokens. Return None if it includes reasoning, which may be hidden."""
    usage = value.get("usage") or value.get("meta_info")
    if not isinstance(usage, dict):
        return None
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or usage
    if isinstance(details, dict) and details.get("reasoning_tokens"):
        return None
    tokens = usage.get("completion_tokens", usage.get("output_tokens"))
    return tokens if type(tokens) is int else None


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
        """Drop what was gathered of a reply, because the stream is about to repeat all of it."""
        self._open.pop((reply_id, 0), None)

    def close(self) -> None:
        while self._open:
            self._close_oldest()

    def _take_event(self, kind: str, event: dict[str, Any]) -> None:
        """Read an event of the Responses or Messages API. Only the first one need have an id."""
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
