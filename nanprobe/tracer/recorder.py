"""Turns hits into incident folders, or counts them as repeats. Runs on the writer's thread."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nanprobe.errors import log, log_failure
from nanprobe.incident import files
from nanprobe.incident.record import Record, Repeat, Repeats, SnapshotStatus
from nanprobe.incident.snapshot_file import write_snapshot
from nanprobe.incident.summary import summarize
from nanprobe.incident.timeline import write_timeline
from nanprobe.tracer.drafts import Drafts
from nanprobe.tracer.evidence import Evidence
from nanprobe.tracer.history import Past
from nanprobe.tracer.lineage import Lineage
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Hazard, Hit, Step, timestamp

_RECENT_REPEATS = 32
_REQUESTS_PER_REPEAT = 8
_HAZARD = -1  # in place of a hit's flags


class Recorder:
    def __init__(self, directory: Path, sites: Sequence[Site], drafts: Drafts) -> None:
        self.folders: list[Path] = []
        self._directory, self._sites, self._drafts = directory, sites, drafts
        self._lineage = Lineage()
        self._records: dict[str, Record] = {}
        self._unsaved: set[str] = set()
        # All that the ledger can tell apart, to the incidents that looked like that.
        self._alike: dict[tuple[int, int], list[str]] = {}

    def record(self, hit: Hit, past: Past, collect: Callable[[], Evidence] | None) -> bool:
        """Returns False if the hit only repeats an earlier incident."""
        alike = self._incidents_like(hit.site, hit.ledger.flags)
        first = alike[-1] if alike and not collect else None
        if not first:
            record = self._drafts.pending(hit)
            if not alike:  # on disk before the long part, so that a crash in it leaves something
                files.write_record(self._directory / record.id, record)
            record, finding, evidence = self._drafts.decide(record, hit, collect)
            record = replace(record, links=self._lineage.links(hit, finding))
            first = next((name for name in alike if self._covers(name, record)), None)
        if first:
            self._count(first, hit.step, hit.affected, is_examined=collect is not None)
        else:
            self._publish(record, past, evidence)
            alike.append(record.id)
        origin = self._records[first or record.id]
        if origin.cause != "cache":  # a reader only passes the poison on
            self._lineage.wrote(origin.id, hit)
        return not first

    def record_hazard(self, hazard: Hazard, past: Past) -> None:
        if alike := self._incidents_like(hazard.sites[0], _HAZARD):
            self._count(alike[0], hazard.step, [], is_examined=True)
        else:
            self._publish(record := self._drafts.for_hazard(hazard), past, None)
            alike.append(record.id)
        self._lineage.wrote_null_block(alike[0])

    def save_counts(self) -> None:
        while self._unsaved:
            record = self._records[self._unsaved.pop()]
            if (folder := self._directory / record.id).exists():
                files.write_record(folder, record)

    def _incidents_like(self, site: Site, flags: int) -> list[str]:
        alike = self._alike.setdefault((site.index, flags), [])
        # An operator who cleared the folder wants the next one in full.
        alike[:] = [name for name in alike if (self._directory / name).exists()]
        return alike

    def _covers(self, name: str, new: Record) -> bool:
        old = self._records[name]
        adds_snapshot = old.snapshot.state == "none" and new.snapshot.state != "none"
        return (old.origin.site, old.cause) == (new.origin.site, new.cause) and not adds_snapshot

    def _publish(self, record: Record, past: Past, evidence: Evidence | None) -> None:
        folder = self._directory / record.id
        files.write_record(folder, replace(record, snapshot=SnapshotStatus("pending")))
        try:
            if evidence:
                write_snapshot(folder / files.SNAPSHOT, evidence.snapshot, record)
        except Exception:
            log_failure("writing a snapshot")
            status = SnapshotStatus("none", ["Writing it failed. See the server's log."])
            record = replace(record, snapshot=status)
        try:
            write_timeline(folder / files.TIMELINE, past.to_timeline(self._sites))
        except Exception:
            log_failure("writing a timeline")
        files.write_record(folder, record)
        self._records[record.id] = record
        self.folders.append(folder)
        spoils_replies = record.origin.model == "target" and record.batch.affected
        log.log(
            logging.ERROR if spoils_replies else logging.WARNING,
            "nanprobe: %s Incident in %s. Next: nanprobe show %s",
            summarize(record),
            folder,
            shlex.quote(str(folder)),
        )

    def _count(self, name: str, step: Step, affected: list[int], *, is_examined: bool) -> None:
        record = self._records[name]
        requests = step.batch.to_record(affected).affected[:_REQUESTS_PER_REPEAT]
        recent = [*record.repeats.recent, Repeat(step.number, timestamp(step.time), requests)]
        count = record.repeats.count + 1
        unexamined = record.repeats.unexamined + (not is_examined)
        repeats = Repeats(count, unexamined, recent[-_RECENT_REPEATS:])
        self._records[name] = replace(record, repeats=repeats)
        self._unsaved.add(name)
        if count in (1, 10, 100, 1000) or count % 10_000 == 0:
            log.warning("nanprobe: repeat %d of the incident in %s.", count, self._directory / name)
