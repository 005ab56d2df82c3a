"""Searches for the smallest part of a call that still fails."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nanprobe.errors import UnavailableError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.reference import fitting
from nanprobe.operations.common.rows import Part, cut, padding_of, parts_of, with_bad_row
from nanprobe.replay.runners import Baseline, Outcome


@dataclass(frozen=True)
class Case:
    parts: tuple[Part, ...]
    target: int  # the index of the part whose lengths are searched
    padding: range

    @property
    def part(self) -> Part:
        return self.parts[self.target]

    def resized(self, rows: range, keys: range | None) -> "Case":
        parts = [*self.parts]
        parts[self.target] = replace(self.part, rows=rows, keys=keys)
        return replace(self, parts=tuple(parts))


Shorten = Callable[[Case, int], Case]


class Search:
    """Shrinks `case` step by step. A cut is kept only if the case still fails after it."""

    def __init__(self, record: Record, baseline: Baseline, on_trial: Callable[[int], None]) -> None:
        self._runner, self._on_trial = baseline.runner, on_trial
        bad_rows = baseline.outcome.bad_rows
        self._snapshot = replace(baseline.snapshot, bad_rows=bad_rows)
        self._is_causal = bool(self._snapshot.scalars.get("causal", True))
        self._page_size = int(self._snapshot.scalars.get("page_size", 1))
        parts = parts_of(record, self._snapshot)
        target = parts.index(with_bad_row(parts, bad_rows))
        self.original = self.case = Case((*parts,), target, padding_of(self._snapshot))
        self.trials = 0

    def shrink(self) -> None:
        self._drop_requests()
        if self.case.padding:
            self._keep_if_failing(replace(self.case, padding=range(0)))
        # Queries go first: with one left, each trial of a long prefill costs no more than a decode.
        self._end_at_bad_row()
        self._search(self.last_queries, len(self.case.part.rows))
        self._search(self.oldest_keys, len(self.case.part.keys or ()))
        # Each cut may open the way for another.
        before = None
        while before != self.case:
            before = self.case
            self._search_if_shorter_fails(self._newest_pages, self._pages())
            self._search_if_shorter_fails(self.last_queries, len(self.case.part.rows))
            self._search_if_shorter_fails(self.oldest_keys, len(self.case.part.keys or ()))

    def build(self, case: Case) -> Snapshot:
        with fitting():
            return cut(self._snapshot, case.parts, case.padding)

    def run(self, snapshot: Snapshot) -> Outcome:
        self.trials += 1
        self._on_trial(self.trials)
        return self._runner.run(snapshot)

    def last_queries(self, case: Case, count: int) -> Case:
        return case.resized(case.part.rows[-count:], case.part.keys)

    def oldest_keys(self, case: Case, count: int) -> Case:
        return self._with_keys(case, (case.part.keys or range(0))[:count])

    def _newest_pages(self, case: Case, count: int) -> Case:
        """Keep a request's newest pages. Dropping whole pages leaves each key in its slot."""
        dropped = (self._pages() - count) * self._page_size
        return self._with_keys(case, (case.part.keys or range(0))[dropped:])

    def _pages(self) -> int:
        return -(-len(self.case.part.keys or ()) // self._page_size)

    def _with_keys(self, case: Case, keys: range) -> Case:
        rows = case.part.rows
        return case.resized(rows[-len(keys) :] if self._is_causal else rows, keys)

    def _drop_requests(self) -> None:
        """Drop the other requests: all at once if that still fails, or else in smaller groups."""
        target = self.case.part
        size = len(self.case.parts) - 1
        while size:
            others = [each for each in self.case.parts if each != target]
            for start in range(0, len(others), size):
                group = set(others[start : start + size])
                parts = tuple(each for each in self.case.parts if each not in group)
                self._keep_if_failing(replace(self.case, parts=parts, target=parts.index(target)))
            size = min(size // 2, len(self.case.parts) - 1)

    def _end_at_bad_row(self) -> None:
        rows, keys = self.case.part.rows, self.case.part.keys
        later = rows.stop - 1 - next(row for row in self._snapshot.bad_rows if row in rows)
        if later:
            keys = keys[:-later] if keys and self._is_causal else keys
            self._keep_if_failing(self.case.resized(rows[:-later], keys))

    def _search_if_shorter_fails(self, shorten: Shorten, length: int) -> None:
        if length > 1 and self._fails(shorten(self.case, length - 1)):
            self._search(shorten, length, failing=length - 1)

    def _search(self, shorten: Shorten, length: int, failing: int | None = None) -> None:
        """Find a short failing length. Doubling from 1, then bisecting, favours a low boundary."""
        passing, failing = 0, failing or length
        while passing + 1 < failing:
            size = min(max(2 * passing, 1), (passing + failing) // 2)
            if self._fails(shorten(self.case, size)):
                failing = size
            else:
                passing = size
        if failing < length:
            self.case = shorten(self.case, failing)

    def _keep_if_failing(self, case: Case) -> None:
        if self._fails(case):
            self.case = case

    def _fails(self, case: Case) -> bool:
        try:
            return bool(self.run(self.build(case)).failures)
        except UnavailableError:  # a shape that the kernel refuses does not show the fault
            return False
