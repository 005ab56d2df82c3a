"""Finds the incidents that hit a reply.

vLLM builds an engine request's id as CHOICE_ + the reply's id + a part + a random suffix. CHOICE_
is there when n > 1. The part numbers a request's prompts (-0), and a response's turns or a chat
batch's conversations (_0). Callers may choose ids, so "job" must not be taken for "job-1". Offline,
ids count from 0 in every run. SGLang uses the reply's id as it is.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nanprobe.check.reply import Reply
from nanprobe.engines.profile import ID_PREFIXES, profile_of
from nanprobe.incident import Cause
from nanprobe.incident.ranks import SECOND_HAND, Event, ExpertFaults, hearsay, seconds
from nanprobe.incident.record import Record, Request

_PREFIX = "|".join(ID_PREFIXES)
_AROUND = re.compile(r"\A\d{1,5}_|(?:-[0-9a-f]{16,32}-beam-\d{1,5})?(?:-[0-9a-f]{8})?\Z")
_PART = re.compile(
    rf"(resp_.+)_\d+|(chatcmpl-.+)_(\d{{1,5}})"
    rf"|(?!chat|resp)((?:generative-scoring-|{_PREFIX}).+?)(?:-prompt-\d+-chunk)?-\d+"
)
_GENERATED = re.compile(rf"(?:\d+_)?(?:{_PREFIX})?(?:[0-9a-f]{{16}}){{1,2}}(?:[-_].*)?")
# Unlike an ordinary word, an id has one of the prefixes, or ends in hexadecimal digits.
ID_IN_TEXT = re.compile(rf"(?<![\w-])(?:(?:{_PREFIX})[\w-]+|[\w-]{{0,99}}[0-9a-f]{{8}}(?![\w-]))")
_QUEUE_SECONDS = 600  # that a request may have waited


class Match(NamedTuple):
    event: Event
    request: Request
    step: int
    time: str
    reader: Event | None = None  # if the request only read KV blocks that `event` spoilt


class RequestIndex:
    def __init__(self, events: Iterable[Event]) -> None:
        # With each match, how many choices the reply must have for the match to be its own.
        self._matches: dict[str, list[tuple[int, Match]]] = defaultdict(list)
        self._faults = [each for each in events if each.origin.record.cause != Cause.MANUAL]
        self.incidents = {
            each.record.id: event.writer or event
            for event in self._faults
            for each in event.members
        }
        for match in _hits(self._faults):
            for name, choices in _names(match.request.id):
                self._matches[name].append((choices, match))

    def known_as(self, request_id: str) -> list[str]:
        """Find the replies' ids that a bare id may mean, such as an X-Request-Id."""
        return [name for x in ("", *ID_PREFIXES) if (name := x + request_id) in self._matches]

    def for_reply(self, reply: Reply) -> list[Match]:
        found = [each for n, each in self._matches.get(reply.id or "", ()) if n <= reply.choices]
        if is_generated(reply.id):
            return found
        # The id may have been used again, so the rest of the reply must agree.
        found = [
            each
            for each in found
            if _gap(reply, each.event.origin.record, each.time, each.time) <= _QUEUE_SECONDS
        ]
        last = {each.request.id: each.request for each in sorted(found, key=lambda m: m.step)}
        return [each for each in found if reply.could_end_with(last[each.request.id])]

    def near(self, reply: Reply) -> list[Event]:
        """Find the faults that may have hit a reply which none of them names, the nearest first."""
        found = []
        for event in self._faults if reply.time else ():
            record = event.origin.record
            if not (record.is_served_fault and record.origin.model == "target"):
                continue  # it spoilt no reply
            # An id from the server rules out every hit whose requests are remembered.
            hits = [] if is_generated(reply.id) else [each for each in record.hits if each.requests]
            spans = [(each.time, each.time) for each in hits]
            if record.repeats.count > len(record.repeats.recent) > 0:
                spans.append((record.time, record.repeats.recent[0].time))
            if spans and (gap := min(_gap(reply, record, *span) for span in spans)) <= 0:
                found.append((gap, event.writer or event))
        return [event for _, event in sorted(found, key=lambda each: each[0])]


def is_generated(reply_id: str | None) -> bool:
    """Whether the server made this id. One that a caller chose may have been used again."""
    return bool(_GENERATED.fullmatch(reply_id or ""))


def _gap(reply: Reply, record: Record, first: str, last: str) -> float:
    """How many seconds lie between these times and the reply, less a minute. It may have run at 10
    tokens a second. vLLM dates it when it begins, and SGLang mostly when it ends."""
    if not reply.time:
        return 0
    with contextlib.suppress(ValueError, OverflowError):
        length = (reply.ending.tokens or 0) / 10
        before = 0 if profile_of(record.environment).dates_replies_at_start else length
        return max(seconds(first) - reply.time - length, reply.time - before - seconds(last)) - 60
    return _QUEUE_SECONDS


def _hits(events: list[Event]) -> Iterator[Match]:
    """List the requests that were hit, each with the fault behind it.

    A victim counts the faults of different origins as repeats of one incident. So its word is taken
    only for a hit that no origin remembers.
    """
    experts = ExpertFaults(events)
    records = [(event, each.record) for event in events for each in (event.origin, *event.peers)]
    records.sort(key=lambda item: hearsay(item[1]))
    records += [(event, each.record) for event in events for each in event.victims]
    claimed: set[tuple[str, int]] = set()
    for event, record in records:
        is_first_hand = record is event.origin.record and record.cause not in SECOND_HAND
        for hit in record.hits:
            source = experts.behind(record, hit.time) or event
            reader = source if source.writer else None
            for request in hit.requests:
                if is_first_hand or (request.id, hit.step) not in claimed:
                    yield Match(source.writer or source, request, hit.step, hit.time, reader)
                claimed.add((request.id, hit.step))


def _names(engine_id: str) -> Iterator[tuple[str, int]]:
    """List the ids under which a file can name this request."""
    yield engine_id, 1
    stem = _AROUND.sub("", engine_id)
    part = _PART.fullmatch(stem)
    if stem != engine_id and (not part or part[2] or is_generated(stem)):
        yield stem, 1  # a chat's id may well end in _1
    if own := re.fullmatch(r"(\d+_.+)-[0-9a-f]{8}", engine_id):
        yield own[1], 1  # a trainer's 7_3 is not always choice 7 of request 3
    if part:
        name = part[1] or part[2] or part[4]
        yield name, max(int(part[3]) + 1, 2) if part[3] and not is_generated(name) else 1
