"""Finds out whether another rank had a fault first, from what it wrote to the shared folder.

An all-reduce spreads a NaN, so one fault makes an incident on every rank. Only the origin should
count it, and log it as an error. Ranks on other hosts are seen only if they share the folder.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident import SnapshotState
from nanprobe.incident.files import RECORD
from nanprobe.incident.ranks import ExpertFaults, hearsay, merge_ranks
from nanprobe.incident.record import Record
from nanprobe.incident.store import Incident, find_incidents
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.step import Poison, timestamp

_NEWEST = 128  # folders that are read
_FOLDER = re.compile(r"\d{8}T\d{6}Z-step\d+-rank(\d+)-[0-9a-f]+")


@dataclass(frozen=True)
class Verdict:
    origin: Record
    is_final: bool  # every rank has finished its record


class OtherRanks:
    def __init__(self, directory: Path, identity: Identity) -> None:
        parallel = identity.environment.get("parallel", {})
        self.count = parallel.get("world_size", 1) * parallel.get("dp_size", 1) - 1
        self._directory, self._identity = directory, identity
        self._read: dict[tuple[str, int, int], list[Incident]] = {}  # until a record changes

    def origin_of(self, record: Record) -> Verdict:
        own = Incident(record, self._directory / record.id, None)
        event = next(each for each in merge_ranks([own, *self._incidents()]) if own in each.members)
        states = [each.record.snapshot.state for each in event.members]
        return Verdict(
            event.origin.record, len(states) > self.count and SnapshotState.PENDING not in states
        )

    def first_to_record(self, poison: Poison, own: Record) -> Record:
        """Find the origin's incident for a hit, which any rank may have counted as a repeat."""
        others = self._incidents() if self.count else []
        if experts := ExpertFaults(merge_ranks(others)).behind(own, timestamp(poison.time)):
            return experts.origin.record
        same = [
            each.record
            for each in others
            for hit in each.record.hits
            if hit.step == poison.step and poison.request_id in (r.id for r in hit.requests)
        ]
        return min([own, *same], key=hearsay)

    def _incidents(self) -> list[Incident]:
        names, read = [], {}
        with contextlib.suppress(OSError):
            matches = (_FOLDER.fullmatch(path.name) for path in self._directory.iterdir())
            names = sorted(m[0] for m in matches if m and int(m[1]) != self._identity.rank)
        for name in names[-_NEWEST:]:
            with contextlib.suppress(OSError, IncidentError):
                status = (self._directory / name / RECORD).stat()
                key = name, status.st_mtime_ns, status.st_size
                read[key] = self._read.get(key) or find_incidents(self._directory / name).incidents
        self._read = read
        return [incident for incidents in read.values() for incident in incidents]
