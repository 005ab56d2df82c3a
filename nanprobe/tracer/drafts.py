"""Builds records from what the host knows, before and after the operands are examined."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nanprobe.device import layout
from nanprobe.device.ledger import decode_peaks, peak_limit
from nanprobe.diagnosis import Finding, Sighting, diagnose
from nanprobe.diagnosis.damage import numbered
from nanprobe.diagnosis.finding import Peak
from nanprobe.errors import log_failure
from nanprobe.incident.exposure import Exposure
from nanprobe.incident.record import FORMAT_VERSION, Origin, Record, SnapshotStatus, Unwatched
from nanprobe.tracer.evidence import Evidence
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.step import Borrowed, Hazard, Hit, Step, in_launch_order, timestamp

_NO_ARENA = "The arena was holding another fault, or this site's snapshots were being rationed."


class Drafts:
    def __init__(
        self,
        sites: Sequence[Site],
        identity: Identity,
        unwatched: Callable[[], list[Unwatched]],
        exposure: Callable[[], Exposure],
    ) -> None:
        self._sites, self._identity = sites, identity
        self._unwatched, self._exposure = unwatched, exposure

    def pending(self, hit: Hit) -> Record:
        return replace(
            self._blank(hit.step, self._origin(hit.site, hit.order), hit.affected),
            last_clean_site=hit.last_clean_site,
            evidence=["The operands had not been examined yet when this was written."],
            snapshot=SnapshotStatus("pending"),
        )

    def decide(
        self, record: Record, hit: Hit, collect: Callable[[], Evidence] | None
    ) -> tuple[Record, Finding, Evidence | None]:
        evidence, status, site = None, SnapshotStatus("none", [_NO_ARENA]), hit.site
        empty_row = bool(hit.ledger.flags & layout.EMPTY_ROW)
        peaks = self._peaks_before(hit)
        sighting = Sighting(hit.bad_input, hit.last_clean_site, peaks, empty_row, hit.unscanned)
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
        if finding.blames_write:
            site = site.writer or site
        lines = list(finding.evidence)
        if hit.earlier_site:
            lines.append(f"Other requests went bad earlier in this step, at {hit.earlier_site}.")
        changes: dict[str, Any] = {"cause": finding.cause, "evidence": lines, "snapshot": status}
        return replace(record, origin=self._origin(site, hit.order), **changes), finding, evidence

    def for_hazard(self, hazard: Hazard) -> Record:
        layers = {layer for site in hazard.sites if (layer := layer_index(site.name)) is not None}
        where = f" of {numbered('layer', layers)}" if layers else ""
        return replace(
            self._blank(hazard.step, self._origin(hazard.sites[0], hazard.order), []),
            cause="cache_tail",
            evidence=[
                f"The null block{where} holds NaN or Inf, and did not when last scanned.",
                "Nothing should be stored there: a padding row's slot is -1, not 0.",
                "Unused block-table entries point at that block, so a kernel that reads past a "
                "request's length will fail from now on. A restart clears it.",
            ],
            snapshot=SnapshotStatus("none", ["No request was hit, so the arena was not spent."]),
        )

    def for_borrowed(self, call: Borrowed, evidence: Evidence, cause: str, line: str) -> Record:
        snapshot, site = evidence.snapshot, evidence.site
        rows = np.array(snapshot.bad_rows, int) + snapshot.row_base
        owners = call.step.batch.requests_of(site.space, rows, snapshot.live_rows)
        record = self._blank(call.step, self._origin(site, call.order), owners if len(rows) else [])
        return replace(record, cause=cause, evidence=[line], snapshot=evidence.status)

    def _blank(self, step: Step, origin: Origin, affected: list[int]) -> Record:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(step.time))
        uptime = {"uptime_seconds": round(step.time - self._identity.started, 3)}
        return Record(
            format_version=FORMAT_VERSION,
            id=f"{stamp}-step{step.number}-rank{origin.rank}-{secrets.token_hex(3)}",
            time=timestamp(step.time),
            step=step.number,
            cause="unknown",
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
