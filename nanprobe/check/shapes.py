"""Finds the generated text in the objects of any API, and joins each reply's streamed chunks."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nanprobe.check import keys
from nanprobe.check.documents import CLASS
from nanprobe.check.reply import Reply
from nanprobe.check.runs import Ending, signs_of_runs
from nanprobe.check.symptoms import Sign

_MAX_DEPTH = 24
_MAX_ID = 512
_CALLERS = ("user", "system", "developer", "tool", "function", "human")
_LIMITS = ("length", "max_tokens", "max_output_tokens")
_STOPS = ("stop", "end_turn", "stop_sequence", "tool_calls", "tool_use")
_HOLDERS = (*keys.CHOICES, "output", "output_ids", "meta_info", "usage")
_OPEN_REPLIES = 512
_NAN_OUTPUT = Sign("nan_output", "yes", "The reply has null or NaN in place of numbers.")
_Key = tuple[str | None, int]


class Place(NamedTuple):
    reply_id: str | None = None
    choice: int = 0
    choices: int = 1
    tokens: int | None = None
    prompt_tokens: int = 0
    time: float | None = None
    is_reasoning: bool = False
    depth: int = 0


class Streams:
    """Gives each reply to `done` when it ends, or when too many others have begun since.
    A string that is neither a reply nor a prompt goes to `other`, with its key."""

    def __init__(self, done: Callable[[Reply], None], other: Callable[[str, str], None]) -> None:
        self.line = 0
        self.last_ended: str | None = None
        self._done, self._other = done, other
        self._open: dict[_Key, Reply] = {}
        self._touched: set[_Key] = set()
        self._announced: str | None = None

    def take(self, value: Any, reply_id: str | None, *, more_follows: bool) -> None:
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and kind.startswith(("response.", "message_", "content_block_")):
            self._take_event(kind, value)
            more_follows = True
        else:
            self._visit("", value, Place(reply_id))
        touched, self._touched = self._touched, set()
        for key in sorted(touched & self._open.keys(), key=lambda key: key[1]):
            reply = self._open[key]
            if reply.ending.reason or (reply.has_text and not (reply.id or more_follows)):
                self.last_ended = reply.id
                self._done(self._open.pop(key))

    def forget(self, reply_id: str | None) -> None:
        """Drop what was gathered of a reply, because the stream is about to repeat all of it."""
        self._open.pop((reply_id, 0), None)

    def close(self, kept: int = 0) -> None:
        while len(self._open) > kept:
            self._done(self._open.pop(next(iter(self._open))))

    def _take_event(self, kind: str, event: dict[str, Any]) -> None:
        """Read an event of the Responses or Messages API. Only the first one need have an id."""
        whole = event.get("response") or event.get("message")
        if isinstance(whole, dict):
            self._announced = _reply_id(whole, None)
            if whole.get("output"):
                self.forget(self._announced)
        if not kind.endswith((".done", ".added")):  # these repeat the deltas
            self._visit("", event, Place(self._announced))

    def _reply_at(self, place: Place) -> Reply:
        key = place.reply_id, place.choice
        reply = self._open.pop(key, None) or Reply(place.reply_id, self.line)
        self._open[key] = reply
        self._touched.add(key)
        self.close(kept=_OPEN_REPLIES)
        reply.choices = max(reply.choices, place.choices)
        reply.time, reply.prompt_tokens = place.time or reply.time, place.prompt_tokens
        reply.ending = Ending(reply.ending.reason, place.tokens or reply.ending.tokens)
        return reply

    def _visit(self, key: str, value: Any, place: Place) -> None:
        if keys.NOT_GENERATED.search(key) or place.depth > _MAX_DEPTH:
            return
        if isinstance(value, dict):
            self._object(key, value, place._replace(depth=place.depth + 1))
        elif isinstance(value, list):
            self._list(key, value, place._replace(depth=place.depth + 1))
        elif _is_nan(value) and keys.POOLED.fullmatch(key):
            self._reply_at(place).add_signs(_NAN_OUTPUT)
        elif key in keys.LOGPROBS:
            with contextlib.suppress(ValueError, OverflowError):  # some exports quote numbers
                self._reply_at(place).add_logprob(None if value is None else float(value))
        elif key in keys.TOKEN_IDS:
            self._reply_at(place).zeros.add(value in (0, "0"))
        elif isinstance(value, str):
            self._string(key, value, place)

    def _list(self, key: str, items: list[Any], place: Place) -> None:
        if key == "messages":  # a saved conversation: all but its last turn was a prompt
            items = items[-1:]
        if key == "data" and len(items) > 1 and all(map(_is_nan, items)):
            key = "embedding"
        for at, item in enumerate(items):
            if key in keys.LOGPROBS and isinstance(item, list):  # SGLang adds a token's id and text
                self._visit(key, item[0] if item else [], place)
            elif key in keys.CHOICES:
                index = item.get("index") if isinstance(item, dict) else None
                choice = index if type(index) is int else at
                self._visit(key, item, place._replace(choice=choice, choices=len(items)))
            else:
                self._visit(key, item, place)

    def _object(self, key: str, value: dict[str, Any], place: Place) -> None:
        if _was_sent(value):
            return
        prompt, outer = value.get("prompt_token_ids"), place.reply_id
        times = (value[each] for each in keys.TIMES if type(value.get(each)) in (int, float))
        place = place._replace(
            reply_id=_reply_id(value, outer),
            prompt_tokens=len(prompt) if isinstance(prompt, list) else place.prompt_tokens,
            time=next(times, place.time),
            tokens=_generated_tokens(value) or place.tokens,
            is_reasoning=place.is_reasoning or "reasoning" in str(value.get("type"))[:40],
        )
        if place.reply_id != outer:  # an incident may name it, though it has no text
            self._reply_at(place)
        if key in ("finish_reason", "incomplete_details"):  # SGLang's, and the Responses API's
            self._finish(value.get("type") or value.get("reason"), place)
        if value.get("tool_calls") or value.get("type") in ("tool_use", "function_call"):
            self._reply_at(place).has_other_output = True
        # Beside sampling parameters or an embedding, text and token ids are the prompt.
        has_prompt = "sampling_params" in value or any(k.startswith("embedding") for k in value)
        skipped = ("text", "texts", "token_ids") if has_prompt else ()
        is_item = "index" in value or "object" in value
        for name, item in value.items():
            # Servers write null for what is absent, but never leave out a ranked item's score.
            is_due = name == "logprob" or (is_item and keys.POOLED.fullmatch(name))
            if name not in skipped and (item is not None or is_due):
                self._visit(name or key, item, place)

    def _string(self, key: str, text: str, place: Place) -> None:
        if key in keys.REASONING or (key in keys.ANSWER and place.is_reasoning):
            self._reply_at(place).reasoning.add(text)
        elif key in keys.ANSWER:
            self._reply_at(place).answer.add(text)
        elif key in keys.TOKENS:
            self._reply_at(place).add_token(text)
        elif key in keys.FINISH:
            self._finish(text, place)
        elif key not in keys.IDS:
            self._other(key, text)
            if (
                key not in keys.WRAPPED
                and len(text) >= 8
                and (signs := signs_of_runs(text, Ending()))
            ):
                self._reply_at(place).add_signs(*signs)

    def _finish(self, reason: object, place: Place) -> None:
        if reason in _LIMITS or reason in _STOPS:
            reply = self._reply_at(place)
            reply.ending = reply.ending._replace(reason="length" if reason in _LIMITS else "stop")


def _reply_id(value: dict[str, Any], outer: str | None) -> str | None:
    """Find the reply's own id. A batch's line and a reply's items have other ids."""
    if outer and not any(key in value for key in _HOLDERS):
        return outer
    holder = value["meta_info"] if isinstance(value.get("meta_info"), dict) else value
    # Offline, a request's id is a number. Any other number under "id" is a row's.
    ids = (holder.get(key) for key in keys.IDS if key != "id" or type(holder.get(key)) is str)
    names = (str(each) for each in ids if type(each) in (str, int))
    return next((name for name in names if len(name) <= _MAX_ID), outer)


def _is_nan(value: Any) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _was_sent(value: dict[str, Any]) -> bool:
    is_request = str(value.get(CLASS)).endswith(("Input", "Request", "Params"))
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
