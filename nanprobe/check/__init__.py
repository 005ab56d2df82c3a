"""Says whether a reply or a log shows a numerical fault, in one pass and bounded memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import BinaryIO

from nanprobe.check import messages
from nanprobe.check.lines import read_lines
from nanprobe.check.reader import Reader
from nanprobe.check.reply import Reply
from nanprobe.check.request_ids import Match, RequestIndex, is_generated
from nanprobe.check.symptoms import Sign, Symptom, Tally, Verdict
from nanprobe.incident.ranks import Event


@dataclass
class Finding:
    """An incident that the file names, with the requests that tie the two."""

    event: Event
    matches: dict[str, Match] = field(default_factory=dict)  # by the engine's request id


@dataclass(frozen=True)
class Checked:
    symptoms: list[Symptom]
    findings: list[Finding]
    has_stray_think_tag: bool

    @property
    def numerical(self) -> Verdict:
        return self.symptoms[0].numerical if self.symptoms else "no"


def check(file: BinaryIO, name: str, events: Iterable[Event]) -> Checked:
    """Read a file and judge it. `name` stands for the file in error messages."""
    case = _Case(RequestIndex(events))
    reader = Reader(case.take_reply, case.take_message)
    for line in read_lines(file, name):
        reader.feed(line)
    reader.close()
    return Checked(case.tally.symptoms, list(case.findings.values()), case.has_stray_think_tag)


class _Case:
    def __init__(self, index: RequestIndex) -> None:
        self.tally = Tally()
        self.findings: dict[str, Finding] = {}
        self.has_stray_think_tag = False
        self._index = index

    def take_reply(self, reply: Reply) -> None:
        signs = reply.signs()
        self.has_stray_think_tag |= reply.has_stray_think_tag
        if reply.id and (matches := self._index.for_reply(reply.id, reply.choices)):
            is_new = self._note(matches)
            # The target model verifies a draft's tokens, so a draft's fault spoils no reply.
            spoils = any(each.event.origin.record.origin.model == "target" for each in matches)
            if is_new and spoils and is_generated(reply.id):
                signs.append(Sign("incident", "yes", "An incident hit this reply."))
            elif is_new and spoils:
                signs.append(Sign("incident", "possible", "An incident hit a reply with this id."))
        for sign in signs:
            self.tally.add(sign, reply.line, reply.id)

    def take_message(self, text: str, line: str, number: int, header_id: str | None) -> None:
        for sign in messages.signs_in_message(text):
            self.tally.add(sign, number, header_id)
            if header_id:
                self._note(self._index.for_header(header_id))
            for request_id in messages.requests_named_in(line):
                self._note(self._index.for_reply(request_id))
            if event := self._index.event(messages.incident_named_in(line) or ""):
                self._finding(event)

    def _note(self, matches: list[Match]) -> bool:
        """Remember these matches, and return whether any of them is new."""
        is_new = False
        for match in matches:
            known = self._finding(match.event).matches
            is_new |= match.request.id not in known
            known[match.request.id] = match
        return is_new

    def _finding(self, event: Event) -> Finding:
        return self.findings.setdefault(event.origin.record.id, Finding(event))
