"""Finds the incidents that hit a reply.

vLLM builds an engine request's id as CHOICE_ + the reply's id + a part + a random suffix. CHOICE_
is there when n > 1. The part numbers a completion's prompts (-0), and a response's turns or a chat
batch's conversations (_0). Callers may choose ids, so "job" must not be taken for "job-1".
SGLang uses the reply's id as it is.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nanprobe.incident import Cause
from nanprobe.incident.ranks import SECOND_HAND, Event, ExpertFaults, hearsay
from nanprobe.incident.record import Request

_CHOICE = re.compile(r"\A\d{1,5}_")
_RANDOM = re.compile(r"(?:-[0-9a-f]{16,32}-beam-\d{1,5})?(?:-[0-9a-f]{8})?\Z")
_PART = re.compile(r"(cmpl-.+)-\d{1,5}|(resp_.+)_\d{1,5}|(chatcmpl-.+)_(\d{1,5})", re.DOTALL)
_GENERATED = re.compile(r"(?:(?:chat)?cmpl-|resp_)(?:[0-9a-f]{16}){1,2}|[0-9a-f]{32}")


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
        self._incidents: dict[str, Event] = {}
        faults = [each for each in events if each.origin.record.cause != Cause.MANUAL]
        for event in faults:
            self._incidents |= {each.record.id: event.writer or event for each in event.members}
        for match in _hits(faults):
            for name, choices in _names(match.request.id):
                self._matches[name].append((choices, match))

    def for_reply(self, reply_id: str, choices: int = 1) -> list[Match]:
        found = self._matches.get(reply_id, ())
        return [match for needed, match in found if needed <= choices]

    def for_header(self, request_id: str) -> list[Match]:
        """Find a request by its X-Request-Id, from which vLLM builds the reply's id."""
        return self.for_reply(f"cmpl-{request_id}") + self.for_reply(f"chatcmpl-{request_id}")

    def event(self, incident_id: str) -> Event | None:
        return self._incidents.get(incident_id)


def is_generated(reply_id: str) -> bool:
    """Whether the server made this id. One that a caller chose may have been used again."""
    return bool(_GENERATED.fullmatch(reply_id))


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
    seen = set()
    for event, record in records:
        is_first_hand = record is event.origin.record and record.cause not in SECOND_HAND
        for hit in record.hits:
            source = experts.behind(record, hit.time) or event
            for request in hit.requests:
                is_hearsay = not is_first_hand and (request.id, hit.step) in claimed
                claimed.add((request.id, hit.step))
                if not is_hearsay and (request.id, source) not in seen:
                    seen.add((request.id, source))
                    reader = source if source.writer else None
                    yield Match(source.writer or source, request, hit.step, hit.time, reader)


def _names(engine_id: str) -> Iterator[tuple[str, int]]:
    """List the ids under which a file can name this request."""
    yield engine_id, 1
    stem = _RANDOM.sub("", _CHOICE.sub("", engine_id), count=1)
    part = _PART.fullmatch(stem)
    if stem != engine_id and (not part or part[3]):  # a chat's id may well end in _1
        yield stem, 1
    if part:
        name = part[1] or part[2] or part[3]
        needed = max(int(part[4]) + 1, 2) if part[4] else 1
        yield name, 1 if is_generated(name) else needed
