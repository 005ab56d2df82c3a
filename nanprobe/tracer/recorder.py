"""Turns hits into incident folders. Runs on the writer's thread alone."""

import secrets
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nanprobe.diagnosis import Sighting, diagnose
from nanprobe.errors import log, log_failure
from nanprobe.incident import files
from nanprobe.incident.record import (
    FORMAT_VERSION,
    Origin,
    Record,
    Repeat,
    Repeats,
    SnapshotStatus,
    Unwatched,
)
from nanprobe.incident.snapshot_file import write_snapshot
from nanprobe.incident.summary import summarize
from nanprobe.incident.timeline import write_timeline
from nanprobe.tracer.evidence import Evidence
from nanprobe.tracer.history import Past
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.step import Hit, timestamp

_RECENT_REPEATS = 32
_REQUESTS_PER_REPEAT = 8
_NO_ARENA = "The arena was holding another fault, or this site's snapshots were being rationed."


@dataclass(frozen=True)
class Identity:
    """Which worker this is."""

    environment: dict[str, Any]
    rank: int = 0
    stage: int = 0


class Recorder:
    def __init__(
        self,
        directory: Path,
        sites: Sequence[Site],
        identity: Identity,
        unwatched: Callable[[], list[Unwatched]],
    ) -> None:
        self.folders: list[Path] = []
        self._directory, self._sites = directory, sites
        self._identity, self._unwatched = identity, unwatched
        self._started = time.time()
        self._records: dict[str, Record] = {}
        self._unsaved: set[str] = set()
        # All that the ledger can tell apart, to the incidents that looked like that.
        self._alike: dict[tuple[int, int], list[str]] = {}

    def record(self, hit: Hit, past: Past, collect: Callable[[], Evidence] | None) -> bool:
        """Returns False if the hit only repeats an earlier incident."""
        alike = self._alike.setdefault((hit.site.index, hit.ledger.flags), [])
        # An operator who cleared the folder wants the next one in full.
        alike[:] = [name for name in alike if (self._directory / name).exists()]
        if alike and not collect:
            self._count(alike[-1], hit)
            return False
        record = self._draft(hit)
        folder = self._directory / record.id
        if not alike:  # on disk before the long part, so that a crash in it leaves something
            files.write_record(folder, record)
        record, evidence = self._decide(record, hit, collect)
        if first := next((name for name in alike if self._covers(name, record)), None):
            self._count(first, hit)
            return False
        files.write_record(folder, replace(record, snapshot=SnapshotStatus("pending")))
        alike.append(record.id)
        self._records[record.id] = record = self._write(folder, record, past, evidence)
        self.folders.append(folder)
        log.error(
            "nanprobe: %s Incident in %s. Next: nanprobe show %s",
            summarize(record),
            folder,
            shlex.quote(str(self._directory if self._has_peers() else folder)),
        )
        return True

    def save_counts(self) -> None:
        while self._unsaved:
            record = self._records[self._unsaved.pop()]
            if (folder := self._directory / record.id).exists():
                files.write_record(folder, record)

    def _has_peers(self) -> bool:
        return bool(self._identity.environment.get("parallel", {}).get("world_size", 1) > 1)

    def _draft(self, hit: Hit) -> Record:
        when, rank = hit.step.time, self._identity.rank
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(when))
        uptime = {"uptime_seconds": round(when - self._started, 3)}
        return Record(
            format_version=FORMAT_VERSION,
            id=f"{stamp}-step{hit.step.number}-rank{rank}-{secrets.token_hex(3)}",
            time=timestamp(when),
            step=hit.step.number,
            cause="unknown",
            origin=self._origin(hit, hit.site),
            batch=hit.step.batch.to_record(hit.affected),
            last_clean_site=hit.last_clean_site,
            evidence=["The operands had not been examined yet when this was written."],
            snapshot=SnapshotStatus("pending"),
            unwatched=self._unwatched(),
            environment=self._identity.environment | uptime,
        )

    def _origin(self, hit: Hit, site: Site) -> Origin:
        place = self._identity.rank, hit.order, self._identity.stage
        return Origin(site.name, layer_index(site.name), site.kind, site.backend, *place)

    def _decide(
        self, record: Record, hit: Hit, collect: Callable[[], Evidence] | None
    ) -> tuple[Record, Evidence | None]:
        evidence, status, site = None, SnapshotStatus("none", [_NO_ARENA]), hit.site
        sighting = Sighting(hit.bad_input, hit.last_clean_site)
        finding = diagnose(sighting, None)
        try:
            if collect:
                status = SnapshotStatus("none", ["Reading it failed. See the server's log."])
                evidence = collect()
                status, site = evidence.status, evidence.site
                if site is not hit.site:  # the ledger's flag is about another site's input
                    sighting = replace(sighting, bad_input=False)
                finding = diagnose(sighting, evidence.snapshot)
        except Exception:
            log_failure("examining a snapshot")
        lines = list(finding.evidence)
        if hit.earlier_site:
            lines.append(f"Other requests went bad earlier in this step, at {hit.earlier_site}.")
        changes: dict[str, Any] = {"cause": finding.cause, "evidence": lines, "snapshot": status}
        return replace(record, origin=self._origin(hit, site), **changes), evidence

    def _covers(self, name: str, new: Record) -> bool:
        old = self._records[name]
        adds_snapshot = old.snapshot.state == "none" and new.snapshot.state != "none"
        return (old.origin.site, old.cause) == (new.origin.site, new.cause) and not adds_snapshot

    def _write(self, folder: Path, record: Record, past: Past, evidence: Evidence | None) -> Record:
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
        return record

    def _count(self, name: str, hit: Hit) -> None:
        record = self._records[name]
        requests = hit.step.batch.to_record(hit.affected).affected[:_REQUESTS_PER_REPEAT]
        repeat = Repeat(hit.step.number, timestamp(hit.step.time), requests)
        recent = [*record.repeats.recent, repeat][-_RECENT_REPEATS:]
        self._records[name] = replace(record, repeats=Repeats(record.repeats.count + 1, recent))
        self._unsaved.add(name)
        if record.repeats.count in (0, 9, 99, 999) or record.repeats.count % 10_000 == 9_999:
            count, folder = record.repeats.count + 1, self._directory / name
            log.warning("nanprobe: repeat %d of the incident in %s.", count, folder)
