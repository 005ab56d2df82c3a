"""Decides which sites are asked for a copy of a healthy call: for `capture`, or for the audit.

One ticket is out at a time, and the device spends it once. Its number goes up only when that copy
has been read, so steps that are already in flight cannot overwrite it.
"""

import fnmatch
import threading
from collections.abc import Callable, Mapping, Sequence

from nanprobe.incident.workers import Answer, AnswerState
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import HealthyCall, Ticket

_EXAMPLES = 4


class Tickets:
    def __init__(self, sites: Sequence[Site], for_audit: Callable[[], frozenset[int]]) -> None:
        self.current: Ticket | None = None  # the serving thread reads this, and takes no lock
        self.answers: dict[str, Answer] = {}  # replaced, never changed
        self._sites, self._for_audit = sites, for_audit
        self._lock = threading.RLock()
        self._number, self._is_spent = 1, False
        self._waiting: dict[str, frozenset[int]] = {}  # by token

    def follow(self, patterns: Mapping[str, str]) -> None:
        """Take on the captures that are ordered now, given as a site pattern for each token."""
        with self._lock:
            if patterns.keys() == self.answers.keys():
                return
            self._waiting = {key: each for key, each in self._waiting.items() if key in patterns}
            self.answers = {
                token: self.answers.get(token) or self._accept(token, pattern)
                for token, pattern in patterns.items()
            }
            self.refresh()

    def refresh(self) -> None:
        """Issue one ticket for all who wait, so that a site that never runs holds up nobody."""
        with self._lock:
            tokens: dict[int, str | None] = dict.fromkeys(self._for_audit())
            for token, sites in reversed(self._waiting.items()):
                tokens |= dict.fromkeys(sites, token)
            self.current = Ticket(self._number, tokens) if tokens and not self._is_spent else None

    def spend(self, call: HealthyCall) -> None:
        with self._lock:
            self._is_spent, self.current = True, None
            self._answer(call.token, Answer(AnswerState.WRITING))

    def passed_over(self, ticket: Ticket) -> None:
        """Note that a step ran with this ticket, and no site spent it."""
        for token, answer in self.answers.items():
            if answer.state == AnswerState.WAITING and token in ticket.tokens.values():
                self._answer(token, Answer(AnswerState.PASSED_OVER))

    def renew(self, call: HealthyCall, answer: Answer | None) -> None:
        """Issue a new ticket, now that the copy was read. An unanswered capture is asked again."""
        with self._lock:
            self._number, self._is_spent = call.ticket + 1, False
            self._answer(call.token, answer or Answer(AnswerState.PASSED_OVER))
            if answer and call.token:
                self._waiting.pop(call.token, None)
            self.refresh()

    def _answer(self, token: str | None, answer: Answer) -> None:
        with self._lock:
            if token is not None and token in self.answers:
                self.answers = self.answers | {token: answer}

    def _accept(self, token: str, pattern: str) -> Answer:
        found = [site for site in self._sites if _matches(site, pattern)]
        if not found:
            examples: dict[str, str] = {}
            for site in (each for each in self._sites if each.operation.reference):
                examples.setdefault(site.kind, site.name)
            return Answer(AnswerState.NO_SITE, ", ".join(list(examples.values())[:_EXAMPLES]))
        replayable = [site for site in found if site.operation.reference]
        self._waiting[token] = frozenset(site.index for site in replayable or found)
        return Answer(AnswerState.WAITING)


def _matches(site: Site, pattern: str) -> bool:
    """Match a kind, or whole parts of a site's name, so that `layers.1` is not layer 10."""
    in_name = fnmatch.fnmatchcase(f".{site.name}.", f"*.{pattern}.*")
    return in_name or fnmatch.fnmatchcase(f"{site.kind}.", f"{pattern}.*")
