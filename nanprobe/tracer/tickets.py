"""Decides which sites are asked for a copy of a healthy call: for `capture`, or for the audit.

One ticket is out at a time, and the device spends it once. Its number goes up only when that copy
has been read, so steps that are already in flight cannot overwrite it.
"""

import fnmatch
import threading
from collections.abc import Callable, Mapping, Sequence

from nanprobe import reference
from nanprobe.incident.workers import Answer
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Ticket

_EXAMPLES = 4


def has_reference(site: Site) -> bool:
    try:
        reference.require(site.operation)
    except reference.UnavailableError:
        return False
    return True


class Tickets:
    def __init__(self, sites: Sequence[Site], for_audit: Callable[[], frozenset[int]]) -> None:
        self.current: Ticket | None = None  # the serving thread reads this, and takes no lock
        self.answers: dict[str, Answer] = {}  # replaced, never changed
        self._sites, self._for_audit = sites, for_audit
        self._lock = threading.RLock()
        self._number, self._is_spent = 1, False
        self._waiting: dict[str, frozenset[int]] = {}  # by token

    def follow(self, patterns: Mapping[str, str]) -> None:
        """`patterns` are the captures that stand ordered, by token."""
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
        with self._lock:
            if self._is_spent:
                self.current = None
            elif self._waiting:
                token, sites = next(iter(self._waiting.items()))
                self.current = Ticket(self._number, sites, token)
            else:
                sites = self._for_audit()
                self.current = Ticket(self._number, sites, None) if sites else None

    def spend(self, ticket: Ticket) -> None:
        with self._lock:
            self._is_spent, self.current = True, None
            self._answer(ticket, Answer("writing"))

    def passed_over(self, ticket: Ticket) -> None:
        """A step ran with this ticket, and no site spent it."""
        with self._lock:
            if self.answers.get(ticket.token or "") == Answer("waiting"):
                self._answer(ticket, Answer("passed_over"))

    def renew(self, ticket: Ticket, answer: Answer | None) -> None:
        """The arena is no longer borrowed. A capture that has no answer is asked for again."""
        with self._lock:
            self._number, self._is_spent = ticket.number + 1, False
            self._answer(ticket, answer or Answer("passed_over"))
            if answer and ticket.token:
                self._waiting.pop(ticket.token, None)
            self.refresh()

    def _answer(self, ticket: Ticket, answer: Answer) -> None:
        if ticket.token is not None and ticket.token in self.answers:
            self.answers = self.answers | {ticket.token: answer}

    def _accept(self, token: str, pattern: str) -> Answer:
        found = [site for site in self._sites if _matches(site, pattern)]
        if not found:
            examples: dict[str, str] = {}
            for site in filter(has_reference, self._sites):
                examples.setdefault(site.kind, site.name)
            return Answer("no_site", ", ".join(list(examples.values())[:_EXAMPLES]))
        replayable = [site for site in found if has_reference(site)]
        self._waiting[token] = frozenset(site.index for site in replayable or found)
        return Answer("waiting")


def _matches(site: Site, pattern: str) -> bool:
    """Whole parts of the name, so that `layers.1` is not layer 10; or else the kind."""
    in_name = fnmatch.fnmatchcase(f".{site.name}.", f"*.{pattern}.*")
    return in_name or fnmatch.fnmatchcase(f"{site.kind}.", f"{pattern}.*")
