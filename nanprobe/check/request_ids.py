"""Finds the incidents that hit a reply.

vLLM builds an engine request's id as CHOICE_ + the reply's id + a part + a random suffix. CHOICE_
is there when n > 1. The part numbers a completion's prompts (-0), and a response's turns or a chat
batch's conversations (_0). Callers may choose ids, so "job" must not be taken for "job-1".
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nanprobe.incident import Cause
from nanprobe.incident.ranks import Event
from nanprobe.incident.record import Request

_CHOICE = re.compile(r"\A\d{1,5}_")
_RANDOM = re.compile(r"(?:-[0-9a-f]{16,32}-beam-\d{1,5})?(?:-[0-9a-f]{8})?\Z")
_PART = re.compile(r"(cmpl-.+)-\d{1,5}|(resp_.+)_\d{1,5}|(chatcmpl-.+)_(\d{1,5})", re.DOTALL)
_GENERATED = re.compile(r"(?:(?:chat)?cmpl-|resp_)(?:[0-9a-f]{16}){1,2}")


class Match(NamedTuple):
    event: Event
    request: Request
    step: int
    time: str


class RequestIndex:
    def __init__(self, events: Iterable[Event]) -> None:
        # With each match, how many choices the reply must have for the match to be its own.
        self._matches: dict[str, list[tuple[int, Match]]] = defaultdict(list)
        self._incidents: dict[str, Event] = {}
        for event in events:
            if event.origin.record.cause != Cause.MANUAL:
                self._incidents |= {each.record.id: event for each in event.members}
                for match in _hits(event):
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


def _hits(event: Event) -> Iterator[Match]:
    """List the requests hit on every rank, the origin's first. A victim may know of more."""
    seen = set()
    for record in (each.record for each in event.members):
        steps = [(record.step, record.time, record.batch.affected)]
        steps += [(each.step, each.time, each.requests) for each in record.repeats.recent]
        for step, time, requests in steps:
            for request in requests:
                if request.id not in seen:
                    seen.add(request.id)
                    yield Match(event, request, step, time)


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
