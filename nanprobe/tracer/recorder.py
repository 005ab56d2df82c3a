"""Tells new incidents from repeats. Runs on the writer's thread."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nanprobe.errors import log_failure
from nanprobe.incident.record import Record, Repeat, Repeats
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.timeline import timeline_bytes
from nanprobe.tracer.drafts import Drafts
from nanprobe.tracer.evidence import Evidence
from nanprobe.tracer.history import Past
from nanprobe.tracer.lineage import Lineage
from nanprobe.tracer.shelf import Shelf
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Borrowed, Hazard, Hit, Step, timestamp

Likeness = tuple[int, int]  # all that the ledger can tell apart: a site, and a hit's flags

_RECENT_REPEATS = 32
_REQUESTS_PER_REPEAT = 8
_HAZARD, _MISMATCH = -1, -2  # in place of a hit's flags


class Recorder:
    def __init__(self, shelf: Shelf, sites: Sequence[Site], drafts: Drafts) -> None:
        self.causes: Counter[str] = Counter()
        self.repeats = 0
        self._shelf, self._sites, self._drafts = shelf, sites, drafts
        self._lineage = Lineage()
        self._alike: dict[Likeness, list[str]] = {}

    def record(self, hit: Hit, past: Past, collect: Callable[[], Evidence] | None) -> bool:
        """Returns False if the hit only repeats an earlier incident."""
        alike = self._incidents_like((hit.site.index, hit.ledger.flags))
        first, timeline = alike[-1] if alike and not collect else None, None
        if not first:
            record = self._drafts.pending(hit)
            if collect and not alike:
                self._shelf.announce(record, timeline := self._timeline(past))
            record, finding, evidence = self._drafts.decide(record, hit, collect)
            record = replace(record, links=self._lineage.links(hit, finding))
            first = next((name for name in alike if self._covers(name, record)), None)
        if first:
            self._count(first, hit.step, hit.affected, is_examined=collect is not None)
        else:
            snapshot = evidence.snapshot if evidence else None
            self._publish(record, timeline or self._timeline(past), snapshot)
            alike.append(record.id)
        origin = self._shelf.record(first or record.id)
        if origin.cause != "cache":  # a reader only passes the poison on
            self._lineage.wrote(origin.id, hit)
        return not first

    def record_hazard(self, hazard: Hazard, past: Past) -> None:
        if alike := self._incidents_like((hazard.sites[0].index, _HAZARD)):
            self._count(alike[0], hazard.step, [], is_examined=True)
        else:
            self._publish(record := self._drafts.for_hazard(hazard), self._timeline(past), None)
            alike.append(record.id)
        self._lineage.wrote_null_block(alike[0])

    def record_capture(self, call: Borrowed, evidence: Evidence, past: Past) -> Path | None:
        """Returns the incident's folder, if it is on disk."""
        line = "This call was saved by nanprobe capture. Its scan found no NaN or Inf."
        record = self._drafts.for_borrowed(call, evidence, "manual", line)
        return self._publish(record, self._timeline(past), evidence.snapshot)

    def record_mismatch(self, call: Borrowed, evidence: Evidence, past: Past, why: str) -> None:
        record = self._drafts.for_borrowed(call, evidence, "mismatch", why)
        if alike := self._incidents_like((call.site.index, _MISMATCH)):
            places = [at for at, each in enumerate(record.batch.requests) if each.affected]
            self._count(alike[0], call.step, places, is_examined=True)
        else:
            self._publish(record, self._timeline(past), evidence.snapshot)
            alike.append(record.id)

    def count_unseen(self, likeness: Likeness, count: int) -> None:
        """Repeats that found the writer too far behind, and of which only the number is known."""
        if alike := self._incidents_like(likeness):
            self._add_repeats(self._shelf.record(alike[-1]), count, count, [])
        else:
            self.repeats += count

    def _incidents_like(self, likeness: Likeness) -> list[str]:
        alike = self._alike.setdefault(likeness, [])
        alike[:] = filter(self._shelf.holds, alike)
        return alike

    def _covers(self, name: str, new: Record) -> bool:
        old = self._shelf.record(name)
        adds_snapshot = self._shelf.lacks_snapshot(name) and new.snapshot.state != "none"
        return (old.origin.site, old.cause) == (new.origin.site, new.cause) and not adds_snapshot

    def _timeline(self, past: Past) -> bytes | None:
        try:
            return timeline_bytes(past.to_timeline(self._sites))
        except Exception:
            log_failure("building a timeline")
            return None

    def _publish(
        self, record: Record, timeline: bytes | None, snapshot: Snapshot | None
    ) -> Path | None:
        self.causes[record.cause] += 1
        return self._shelf.publish(record, timeline, snapshot)

    def _count(self, name: str, step: Step, affected: list[int], *, is_examined: bool) -> None:
        requests = step.batch.requests(affected[:_REQUESTS_PER_REPEAT], set(affected))
        repeat = Repeat(step.number, timestamp(step.time), requests, len(step.batch.request_ids))
        self._add_repeats(self._shelf.record(name), 1, not is_examined, [repeat])

    def _add_repeats(self, record: Record, count: int, unexamined: int, new: list[Repeat]) -> None:
        old = record.repeats
        recent = [*old.recent, *new][-_RECENT_REPEATS:]
        repeats = Repeats(old.count + count, old.unexamined + unexamined, recent)
        self._shelf.update(replace(record, repeats=repeats))
        self.repeats += count
        if not old.count or len(str(repeats.count)) > len(str(old.count)):  # at each power of ten
            self._shelf.log_repeat(record.id)
