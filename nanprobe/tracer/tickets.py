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
from nanprobe.tracer.step import Borrowed, Ticket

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
        """The ticket is for all who wait, so that one whose site never runs holds up no other."""
        with self._lock:
            tokens: dict[int, str | None] = dict.fromkeys(self._for_audit())
            for token, sites in reversed(self._waiting.items()):
                tokens |= dict.fromkeys(sites, token)
            self.current = Ticket(self._number, tokens) if tokens and not self._is_spent else None

    def spend(self, call: Borrowed) -> None:
        with self._lock:
            self._is_spent, self.current = True, None
            self._answer(call.token, Answer("writing"))

    def passed_over(self, ticket: Ticket) -> None:
        """A step ran with this ticket, and no site spent it."""
        for token, answer in self.answers.items():
            if answer.state == "waiting" and token in ticket.tokens.values():
                self._answer(token, Answer("passed_over"))

    def renew(self, call: Borrowed, answer: Answer | None) -> None:
        """The arena is no longer borrowed. A capture that has no answer is asked for again."""
        with self._lock:
            self._number, self._is_spent = call.ticket + 1, False
            self._answer(call.token, answer or Answer("passed_over"))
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
