"""Turns a hit into an incident, or into a repeat of an earlier one."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nanprobe.device import layout
from nanprobe.device.ledger import decode_peaks, peak_limit
from nanprobe.diagnosis import Sighting, WeightSearch, diagnose
from nanprobe.diagnosis.overflow import Peak, lead_up
from nanprobe.engines.profile import profile_of
from nanprobe.errors import log_failure
from nanprobe.incident import Cause, SnapshotState
from nanprobe.incident.record import (
    FORMAT_VERSION,
    WRITTEN_BY,
    Contained,
    Exposure,
    Link,
    Origin,
    Record,
    Repeat,
    Repeats,
    SnapshotStatus,
    Unwatched,
)
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.timeline import timeline_bytes
from nanprobe.operations import kind_named
from nanprobe.operations.common.diagnosis import Finding
from nanprobe.text import numbered
from nanprobe.tracer.containment import Action, Containment
from nanprobe.tracer.history import FrozenHistory
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.step import (
    BadNullBlock,
    HealthyCall,
    Hit,
    Likeness,
    Poison,
    Step,
    in_launch_order,
    timestamp,
)
from nanprobe.tracer.storage.outbox import Outbox
from nanprobe.tracer.writer.counts import Counts
from nanprobe.tracer.writer.ranks import OtherRanks
from nanprobe.tracer.writer.snapshots import SavedCall, SnapshotReader

_RECENT_REPEATS = 32
_REQUESTS_PER_REPEAT = 8
_NULL_BLOCK_FLAGS, _MISMATCH_FLAGS = -1, -2  # for a likeness, in place of a hit's flags
_NAMED_WEIGHTS = 8
_TO_REPLAY = (Cause.COMPUTED, Cause.OVERFLOW)  # for these, the first whole snapshot is news
_UNEXPLAINED = (*_TO_REPLAY, Cause.UNKNOWN)
_NO_ARENA = "Another fault was being saved, or snapshot_interval had not passed since the last."
_READ_FAILED = "Reading it failed. See the log."

# Looks into the adapters of a hit's requests: before its site if the flag is set, or else in it.
SearchAdapters = Callable[[Hit, bool], WeightSearch]


class IncidentWriter:
    """Builds each record and hands it to the outbox. Only the writer thread calls it."""

    def __init__(
        self,
        sites: Sequence[Site],
        identity: Identity,
        *,
        snapshots: SnapshotReader,
        search_weights: Callable[[Hit], WeightSearch],
        search_adapters: SearchAdapters,
        outbox: Outbox,
        ranks: OtherRanks,
        unwatched: Callable[[], list[Unwatched]],
        exposure: Callable[[], Exposure],
        containment: Containment,
    ) -> None:
        self.counts, self._containment = Counts(outbox, ranks), containment
        self._ranks, self._search_weights = ranks, search_weights
        self._search_adapters = search_adapters
        self._sites, self._identity = sites, identity
        self._snapshots, self._outbox = snapshots, outbox
        self._unwatched, self._exposure = unwatched, exposure
        self._cache_advice = profile_of(identity.environment).cache_advice
        self._null_block_writer: str | None = None
        self._bad_weights: dict[str, set[str]] = {}  # of each incident that has some
        self._alike: dict[Likeness, list[str]] = {}  # the ids of the incidents so far

    def write_hit(self, hit: Hit, history: FrozenHistory) -> bool:
        """Turn a hit into an incident. Return False if it only repeats an earlier one."""
        alike = self._incidents_like(hit.likeness)
        writer = self._writer_of(hit.read)
        if not hit.has_snapshot:  # then only its writer could tell it from the last one
            known = writer if _is_reader(hit) else None
            if same := [name for name in alike if self._outbox.record(name).written_by == known]:
                self._count_hit(same[-1], hit)
                return False

        record, timeline = self._pending(hit), None
        if hit.has_operands and not alike:  # on disk first, in case the device or the process dies
            self._outbox.announce(record, timeline := self._timeline(history))
        saved = self._read(hit)
        finding = self._diagnose(hit, saved)
        record = replace(
            self._decided(record, hit, saved, finding), links=self._links(finding, writer)
        )

        if first := next((name for name in alike if self._covers(name, record, finding)), None):
            self._count_hit(first, hit)
            return False
        advice = self._containment.poison_advice if self._poisons_cache(record, hit) else ""
        if hit.examined and hit.examined.names_operation:
            advice = finding.evidence[0].removesuffix(".") + "."  # it may end in a line of code
            self._link_to_operation(record, hit)
        snapshot = saved.snapshot if saved else None
        self._publish(record, timeline or self._timeline(history), snapshot, advice)
        alike.append(record.id)
        if finding.weights:
            self._bad_weights[record.id] = set(finding.weights)
        self._note_poison(record, hit)
        return True

    def write_null_block(self, found: BadNullBlock, history: FrozenHistory) -> None:
        if alike := self._incidents_like((found.sites[0].index, _NULL_BLOCK_FLAGS)):
            self._count(alike[0], found.step, [], is_examined=True)
        else:
            self._publish(record := self._for_null_block(found), self._timeline(history), None)
            alike.append(record.id)
        self._null_block_writer = alike[0]

    def write_capture(
        self, call: HealthyCall, saved: SavedCall, history: FrozenHistory
    ) -> Path | None:
        """Write what `nanprobe capture` asked for. Return the folder, if it is on disk."""
        line = "This call was saved by nanprobe capture. Its scan found no NaN or Inf."
        record = self._for_healthy_call(call, saved, Cause.MANUAL, line)
        return self._publish(record, self._timeline(history), saved.snapshot)

    def write_mismatch(
        self, call: HealthyCall, saved: SavedCall, history: FrozenHistory, why: str
    ) -> None:
        record = self._for_healthy_call(call, saved, Cause.MISMATCH, why)
        if alike := self._incidents_like((call.site.index, _MISMATCH_FLAGS)):
            places = [at for at, each in enumerate(record.batch.requests) if each.affected]
            self._count(alike[0], call.step, places, is_examined=True)
        else:
            self._publish(record, self._timeline(history), saved.snapshot)
            alike.append(record.id)

    def write_action(self, last_step: int, action: Action) -> None:
        """Add what containment did to the incidents that it answered."""
        blocks = action.blocks
        for name, outcomes in self._containment.share_out(last_step, action).items():
            if self._outbox.holds(name):
                old = (record := self._outbox.record(name)).contained or Contained()
                new = Contained(dict(Counter(old.requests) + outcomes), old.blocks + blocks)
                self._outbox.update(replace(record, contained=new))
                blocks = 0

    def count_unseen(self, likeness: Likeness, count: int) -> None:
        """Count repeats that came while the writer was too far behind to keep their details."""
        if alike := self._incidents_like(likeness):
            self._add_repeats(self._outbox.record(alike[-1]), count, count, [])
        else:
            self.counts.repeats += count

    def _pending(self, hit: Hit) -> Record:
        return replace(
            self._blank(hit.step, self._origin(hit.site, hit.order), hit.affected),
            last_clean_site=hit.last_clean_site,
            feeds=hit.site.feeds.name if hit.site.feeds else None,
            evidence=["The operands had not been examined yet when this was written."],
            snapshot=SnapshotStatus(SnapshotState.PENDING),
        )

    def _read(self, hit: Hit) -> SavedCall | None:
        if hit.examined:
            return SavedCall(hit.site, hit.examined.snapshot, hit.examined.status)
        try:
            return self._snapshots.read_hit(hit) if hit.has_operands else None
        except Exception:
            log_failure("examining a snapshot")
            return None

    def _diagnose(self, hit: Hit, saved: SavedCall | None) -> Finding:
        """Decide the cause from the snapshot. If that fails, go by the ledger alone."""
        if hit.examined and (found := hit.examined.finding):
            return replace(found, evidence=found.evidence + lead_up(self._peaks_before(hit)))
        sighting = Sighting(
            bad_input=hit.bad_input,
            last_clean_site=hit.last_clean_site,
            peaks=self._peaks_before(hit),
            empty_row=bool(hit.ledger.flags & layout.EMPTY_ROW),
            unscanned=hit.unscanned,
            cache_advice="" if self._containment.is_on else self._cache_advice,
            search_weights=lambda: self._search_weights(hit),
            search_adapters=lambda is_upstream: self._search_adapters(hit, is_upstream),
            read_spoilt_blocks=_is_reader(hit),
        )
        if saved:
            # If the snapshot points to an inner site, the ledger's flag is about another input.
            bad_input = hit.bad_input and saved.site is hit.site
            try:
                return diagnose(replace(sighting, bad_input=bad_input), saved.snapshot)
            except Exception:
                log_failure("examining a snapshot")
        return diagnose(sighting, None)

    def _decided(
        self, record: Record, hit: Hit, saved: SavedCall | None, finding: Finding
    ) -> Record:
        site = saved.site if saved else hit.site
        lines = [*finding.evidence, *(hit.examined.notes if hit.examined else ())]
        if hit.earlier_site:
            lines.append(f"Other requests went bad earlier in this step, at {hit.earlier_site}.")
        why_none = _READ_FAILED if hit.has_operands else _NO_ARENA
        return replace(
            record,
            origin=self._origin(site.writer or site if finding.blames_write else site, hit.order),
            cause=finding.cause,
            evidence=lines,
            by_request=finding.by_request,
            snapshot=saved.status if saved else SnapshotStatus(notes=[why_none]),
            bad_weights=finding.weights[:_NAMED_WEIGHTS] if finding.weights_are_upstream else [],
        )

    def _writer_of(self, poison: Poison | None) -> str | None:
        """Name the incident of the hit that left this poison, on the rank where that began."""
        if poison is None or poison.incident is None:
            return None
        if poison.own_record and self._ranks.count:
            first = self._ranks.first_to_record(poison, poison.own_record)
            poison.incident, poison.own_record = first.id, None
            if first.origin.layer is not None:  # a victim may have seen it only a layer later
                poison.layer = min(poison.layer, first.origin.layer)
        return poison.incident

    def _links(self, finding: Finding, writer: str | None) -> list[Link]:
        if finding.in_null_block:
            writer = self._null_block_writer
        is_read = finding.cause in (Cause.CACHE, Cause.CACHE_TAIL)
        return [Link(WRITTEN_BY, writer)] if writer and is_read else []

    def _link_to_operation(self, record: Record, hit: Hit) -> None:
        """Lead here from an earlier incident at this site, which could name no operation."""
        for name in self._incidents_like((hit.site.index, layout.BAD_OUTPUT))[-1:]:
            if not (old := self._outbox.record(name)).links and old.cause in _UNEXPLAINED:
                self._outbox.update(replace(old, links=[Link("explained_by", record.id)]))

    def _note_poison(self, record: Record, hit: Hit) -> None:
        read_poison = hit.holds_poison or record.cause in (Cause.CACHE, Cause.CACHE_TAIL)
        self._containment.note_hit(record.id, hit, read_poison=read_poison and bool(hit.wrote))
        if hit.wrote:  # a reader only passes its writer's poison on
            hit.wrote.incident = record.written_by or record.id
            hit.wrote.own_record = None if record.written_by else record

    def _poisons_cache(self, record: Record, hit: Hit) -> bool:
        """Whether bad values reached the KV cache. Few of the last layer's results go there."""
        if hit.wrote is None:
            return False
        kind = kind_named(record.origin.kind)
        if kind.fills_cache or kind.has_state or record.cause == Cause.CACHE:
            return True
        layers = (layer_index(site.name) for site in self._sites if site.model == "target")
        last = max((layer for layer in layers if layer is not None), default=math.inf)
        clean = layer_index(hit.last_clean_site or "") if hit.bad_input else None
        return (hit.wrote.layer if clean is None else clean) < last

    def _for_null_block(self, found: BadNullBlock) -> Record:
        layers = {layer for site in found.sites if (layer := layer_index(site.name)) is not None}
        where = f" of {numbered('layer', layers)}" if layers else ""
        cure = "Containment zeroes it." if self._containment.is_on else "A restart clears it."
        return replace(
            self._blank(found.step, self._origin(found.sites[0], found.order), []),
            cause=Cause.CACHE_TAIL,
            evidence=[
                f"The null block{where} holds NaN or Inf, and did not when last scanned.",
                "Nothing should be stored there: a padding row's slot is -1, not 0.",
                "Unused block-table entries point at that block, so a kernel that reads past a "
                f"request's length will fail from now on. {cure}",
            ],
            snapshot=SnapshotStatus(notes=["No request was hit, so the arena was not spent."]),
        )

    def _for_healthy_call(
        self, call: HealthyCall, saved: SavedCall, cause: Cause, line: str
    ) -> Record:
        snapshot, site = saved.snapshot, saved.site
        rows = np.array(snapshot.bad_rows, int) + snapshot.row_base
        owners = call.step.batch.requests_of(site.space, rows, snapshot.live_rows)
        record = self._blank(call.step, self._origin(site, call.order), owners if len(rows) else [])
        return replace(record, cause=cause, evidence=[line], snapshot=saved.status)

    def _blank(self, step: Step, origin: Origin, affected: list[int]) -> Record:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(step.time))
        uptime = {"uptime_seconds": round(step.time - self._identity.started, 3)}
        return Record(
            format_version=FORMAT_VERSION,
            id=f"{stamp}-step{step.number}-rank{origin.rank}-{secrets.token_hex(3)}",
            time=timestamp(step.time),
            step=step.number,
            cause=Cause.UNKNOWN,
            origin=origin,
            batch=step.batch.to_record(affected),
            unwatched=self._unwatched(),
            environment=self._identity.environment | uptime,
            worker=self._identity.id,
            exposure=self._exposure(),
        )

    def _origin(self, site: Site, order: int) -> Origin:
        place = self._identity.rank, order, self._identity.stage, site.model
        return Origin(site.name, layer_index(site.name), site.kind, site.backend, *place)

    def _peaks_before(self, hit: Hit) -> list[Peak]:
        orders, words = hit.site_words[:, layout.SITE_ORDER], hit.site_words[:, layout.SITE_PEAK]
        values = decode_peaks(words).tolist()
        return [
            Peak(site.name, site.kind, layer_index(site.name), value, peak_limit(words[site.index]))
            for site in in_launch_order(self._sites, orders)
            if site.scans_output and orders[site.index] < hit.order
            if 0 <= (value := values[site.index]) < math.inf
        ]

    def _incidents_like(self, likeness: Likeness) -> list[str]:
        alike = self._alike.setdefault(likeness, [])
        alike[:] = filter(self._outbox.holds, alike)
        return alike

    def _covers(self, name: str, new: Record, finding: Finding) -> bool:
        """Whether a new record only repeats this incident."""
        old = self._outbox.record(name)
        if self._outbox.lacks_snapshot(name) and new.snapshot.state != SnapshotState.NONE:
            return False
        states = old.snapshot.state, new.snapshot.state
        if states == (SnapshotState.PARTIAL, SnapshotState.COMPLETE) and new.cause in _TO_REPLAY:
            return False
        if finding.weights and self._bad_weights.get(name, set()).isdisjoint(finding.weights):
            return False
        return _identity(old) == _identity(new)

    def _timeline(self, history: FrozenHistory) -> bytes | None:
        try:
            return timeline_bytes(history.to_timeline(self._sites))
        except Exception:
            log_failure("building a timeline")
            return None

    def _publish(
        self, record: Record, timeline: bytes | None, snapshot: Snapshot | None, advice: str = ""
    ) -> Path | None:
        self.counts.add_incident(record)
        return self._outbox.publish(record, timeline, snapshot, advice)

    def _count_hit(self, name: str, hit: Hit) -> None:
        self._count(name, hit.step, hit.affected, is_examined=hit.has_snapshot)
        self._note_poison(self._outbox.record(name), hit)

    def _count(self, name: str, step: Step, affected: list[int], *, is_examined: bool) -> None:
        requests = step.batch.requests(affected[:_REQUESTS_PER_REPEAT], set(affected))
        repeat = Repeat(step.number, timestamp(step.time), requests, len(step.batch.request_ids))
        self._add_repeats(self._outbox.record(name), 1, not is_examined, [repeat])

    def _add_repeats(self, record: Record, count: int, unexamined: int, new: list[Repeat]) -> None:
        old = record.repeats
        recent = [*old.recent, *new][-_RECENT_REPEATS:]
        repeats = Repeats(old.count + count, old.unexamined + unexamined, recent)
        self._outbox.update(replace(record, repeats=repeats))
        is_round = not old.count or len(str(repeats.count)) > len(str(old.count))  # a power of ten
        if self.counts.add_repeats(record, count) and is_round:
            self._outbox.log_repeat(record.id)


def _identity(record: Record) -> tuple[object, ...]:
    return record.origin.site, record.cause, record.written_by, record.by_request


def _is_reader(hit: Hit) -> bool:
    """Whether these requests read KV blocks that are sure to be bad in this layer."""
    return hit.read is not None and hit.read.layer < (layer_index(hit.site.name) or 0)
