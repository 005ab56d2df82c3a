"""Says whether a reply or a log shows a numerical fault, in one pass and bounded memory."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import BinaryIO

from nanprobe.check.lines import read_lines
from nanprobe.check.messages import Messages
from nanprobe.check.reader import HEADER, Reader
from nanprobe.check.reply import Reply
from nanprobe.check.request_ids import ID_IN_TEXT, Match, RequestIndex, is_generated
from nanprobe.check.symptoms import Sign, Symptom, Tally, Verdict
from nanprobe.incident.ranks import Event

_INCIDENT = re.compile(r"\d{8}T\d{6}Z-step\d{1,20}-rank\d{1,6}-[0-9a-f]{1,32}")
_TIMED_REPLIES = 16
_HIT = Sign("incident", "yes", "An incident hit a request with this id.")
_HIT_BY_A_COMMON_ID = Sign(
    "incident", "possible", f"{_HIT.detail} Such an id may be used again, so compare the times."
)
Findings = dict[Event, dict[str, Match]]  # each one's requests, by the engine's id


@dataclass(frozen=True)
class Checked:
    symptoms: list[Symptom]
    findings: Findings
    has_stray_think_tag: bool
    nearby: list[Event]  # they struck at the time of a bad reply that no incident names

    @property
    def numerical(self) -> Verdict:
        return self.symptoms[0].numerical if self.symptoms else "no"


def check(file: BinaryIO, name: str, events: Iterable[Event]) -> Checked:
    """Read a file and judge it. `name` stands for the file in error messages."""
    case = _Case(index := RequestIndex(events))
    reader = Reader(case.take_reply, case.take_message)
    start = ""
    for line in read_lines(file, name):
        reader.feed(line)
        start = (start + line.text.strip())[:1024]
    reader.close()
    case.take_ids([start], 1)  # a file may be just an id, of any form
    nearby = list(dict.fromkeys(event for each in case.unmatched for event in index.near(each)))
    return Checked(case.tally.symptoms, case.findings, case.has_stray_think_tag, nearby)


class _Case:
    def __init__(self, index: RequestIndex) -> None:
        self.tally = Tally()
        self.findings: Findings = {}
        self.unmatched: list[Reply] = []
        self.has_stray_think_tag = False
        self._index, self._messages = index, Messages()
        self._time: float | None = None  # of the latest HTTP response

    def take_reply(self, reply: Reply, shown: Iterable[Sign] = (), is_bare: bool = False) -> None:
        signs = [*reply.signs(), *shown]
        self.has_stray_think_tag |= reply.answer.first_think_tag == "/"
        reply.time = reply.time or self._time
        # Every offline run has a request 0, and every data set a row 0. With no sign, such a number
        # counts only if it is asked about, or if the file gives its prompt and hides its output.
        is_hidden = reply.prompt_tokens and not (reply.has_text or reply.zeros.seen)
        is_cleared = (reply.id or "").isdecimal() and not (signs or is_bare or is_hidden)
        matches = [] if is_cleared else self._index.for_reply(reply)
        if signs and reply.time and not matches and len(self.unmatched) < _TIMED_REPLIES:
            self.unmatched.append(reply)
        new = [each for each in matches if each.request.id not in self.findings.get(each.event, ())]
        for match in new:
            self.findings.setdefault(match.event, {}).setdefault(match.request.id, match)
        # The target model verifies a draft's tokens, so a draft's fault spoils no reply.
        if any(each.event.origin.record.origin.model == "target" for each in new):
            signs.append(_HIT if is_generated(reply.id) else _HIT_BY_A_COMMON_ID)
        for sign in signs:
            self.tally.add(sign, reply.line, reply.id)

    def take_message(self, text: str, line: str, number: int) -> None:
        if header := HEADER.match(line):
            self.take_ids([header["id"]] if header["id"] else [], number)
            with contextlib.suppress(ValueError, OverflowError):
                self._time = parsedate_to_datetime(header["date"]).timestamp()
        if signs := list(self._messages.signs(text, line)):
            self.take_reply(Reply(None, number), signs)
            if (name := _INCIDENT.search(line)) and name[0] in self._index.incidents:
                self.findings.setdefault(self._index.incidents[name[0]], {})
        if self._index.incidents:
            self.take_ids(ID_IN_TEXT.findall(line if signs else text), number)

    def take_ids(self, ids: list[str], number: int) -> None:
        for name in (name for each in ids for name in self._index.known_as(each)):
            self.take_reply(Reply(name, number), is_bare=True)
