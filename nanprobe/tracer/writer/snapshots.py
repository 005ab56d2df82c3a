"""Assembles a snapshot: the arena's contents, then the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from nanprobe.device.arena import ArenaCopy, drain, drain_healthy
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import HostLink, WeightsChangedError
from nanprobe.errors import log_failure
from nanprobe.incident import Role, SnapshotState
from nanprobe.incident.record import SnapshotStatus
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import DTYPES, FLOATS, non_finite
from nanprobe.numerics.strides import span_bytes, strided_view
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import HealthyCall, Hit, Step

WEIGHT_BUDGET = "weight_budget"  # a scalar, in bytes, for a site that is asked again


class Selection(dict[str, torch.Tensor]):
    """What `Site.weights` may return, when it has more to say than the weights' names."""

    def __init__(self, weights: Mapping[str, torch.Tensor], *, ask_again: bool = False) -> None:
        super().__init__(weights)
        self.ask_again = ask_again  # with these in the snapshot, it can choose the others
        self.spare: set[str] = set()  # only a replay needs these; the cause does not
        self.missing: list[str] = []  # what the cause depends on, and could not be named
        self.notes: list[str] = []

    def add(self, weights: Mapping[str, torch.Tensor], *, needed: bool) -> None:
        self.update(weights)
        if not needed:
            self.spare.update(weights)


@dataclass(frozen=True)
class SavedCall:
    site: Site
    snapshot: Snapshot
    status: SnapshotStatus
    rows: list[int] = field(default_factory=list)  # of a healthy call: those with their weights


class SnapshotReader:
    """Reads the arena, and then the weights that the saved rows used."""

    def __init__(self, buffers: Buffers, link: HostLink, arming: Arming) -> None:
        self._buffers, self._link, self._arming = buffers, link, arming

    def read_hit(self, hit: Hit) -> SavedCall:
        copy = drain(self._buffers.arena, self._link, hit.site.operands)
        # Free the arena now, so that a second fault need not wait for this one's diagnosis.
        self._arming.drained(hit.ledger.generation, hit.site.index)
        # A site's later call in the same step adds its rows to the hit, though not to the arena.
        rows, count = hit.ledger.rows - copy.row_base, hit.ledger.row_count
        snapshot = _snapshot(hit.site, hit.step, copy, count)
        snapshot = replace(snapshot, bad_rows=rows[(rows >= 0) & (rows < count)].tolist())
        return self._complete(*_refined(hit.site, snapshot), copy, hit.step.epoch)

    def read_healthy(self, call: HealthyCall, most_rows: int) -> SavedCall | None:
        """Read a healthy call, with the weights of a few rows. None if a hit took the arena."""
        copy = drain_healthy(self._buffers, self._link, call.site.operands, call.generation)
        if copy is None:
            return None
        first = next(iter(copy.tensors.values()))  # the output, where there is one
        count = first.source.shape[0] if first.source else len(first.tensor)
        snapshot = _snapshot(call.site, call.step, copy, count)
        rows = first.row_numbers()[: max(snapshot.live_rows - first.first_row, 0)]
        rows = rows[torch.linspace(0, len(rows) - 1, min(most_rows, len(rows))).long()]
        # The rows of a request that was hit earlier are still bad, so they are passed over.
        damage = non_finite(first.take(rows), allow_mask=first.masked)
        wanted = rows[~damage.reshape(len(rows), -1).any(1)].tolist() if len(rows) else []
        site, snapshot = _refined(call.site, snapshot)
        # A site chooses weights for the bad rows, so the wanted rows pose as bad for that step.
        saved = self._complete(site, replace(snapshot, bad_rows=wanted), copy, call.step.epoch)
        return replace(saved, snapshot=replace(saved.snapshot, bad_rows=[]), rows=wanted)

    def _complete(self, site: Site, snapshot: Snapshot, copy: ArenaCopy, epoch: int) -> SavedCall:
        notes = list(copy.omissions)
        try:
            snapshot = (
                self._with_weights(snapshot, site, epoch, notes) if site.weights else snapshot
            )
        except WeightsChangedError:
            snapshot = replace(snapshot, omitted=[*snapshot.omitted, "the weights"])
            notes.append("The weights are left out: they were unloaded or changed after this step.")
        snapshot = site.finish(snapshot) if site.finish else snapshot
        state = SnapshotState.PARTIAL if notes else SnapshotState.COMPLETE
        return SavedCall(site, snapshot, SnapshotStatus(state, notes))

    def _with_weights(
        self, snapshot: Snapshot, site: Site, epoch: int, notes: list[str]
    ) -> Snapshot:
        asked: set[str] = set()
        link, room = self._link, self._buffers.arena.nbytes
        while True:
            selection = self._select(snapshot, site, epoch)
            tensors, omitted = dict(snapshot.tensors), [*snapshot.omitted, *selection.missing]
            notes += selection.notes
            fresh = [name for name in selection if name not in asked]
            asked.update(fresh)
            # Smallest first, so that scales are never crowded out.
            fresh.sort(key=lambda name: (name in selection.spare, selection[name].nbytes))
            for name in fresh:
                weight = torch.atleast_1d(selection[name].detach())
                if problem := _problem(weight, link, room):
                    notes.append(f"{name} is left out: {problem}.")
                    # Packed integers have no bad value, so without them the cause is still known.
                    is_packed = weight.dtype in DTYPES and weight.dtype not in FLOATS
                    if not is_packed and name not in selection.spare:
                        omitted.append(name)
                    continue
                room -= len(data := span_bytes(weight))
                copy = strided_view(
                    link.read(data, epoch), weight.dtype, weight.shape, weight.stride()
                )
                tensors[name] = Saved(copy, Role.WEIGHT)
            snapshot = replace(snapshot, tensors=tensors, omitted=omitted)
            if not selection.ask_again or WEIGHT_BUDGET in snapshot.scalars:
                return snapshot
            scalars = snapshot.scalars | {WEIGHT_BUDGET: self._buffers.arena.nbytes}
            snapshot = replace(snapshot, scalars=scalars)

    def _select(self, snapshot: Snapshot, site: Site, epoch: int) -> Selection:
        assert site.weights is not None
        # In mid-reload, even looking the parameters up may fail.
        if self._link.epoch != epoch:
            raise WeightsChangedError
        try:
            weights = site.weights(snapshot)
        except Exception:
            if self._link.epoch != epoch:
                raise WeightsChangedError from None
            log_failure("looking up a site's weights")
            failed = Selection({})
            failed.missing.append("the weights")
            failed.notes.append("Weights are left out: looking them up failed. See the log.")
            return failed
        return weights if isinstance(weights, Selection) else Selection(weights)


def _refined(site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
    return site.refine(site, snapshot) if site.refine else (site, snapshot)


def _snapshot(site: Site, step: Step, copy: ArenaCopy, row_count: int) -> Snapshot:
    if (copy.site, copy.step) != (site.index, step.number):
        raise RuntimeError(f"the arena holds step {copy.step}, not step {step.number}")
    scalars = site.scalars | dict(zip(site.value_names, copy.values, strict=False))
    if site.step_scalars:
        scalars |= site.step_scalars(step.batch)
    if site.page_size:
        scalars |= {"page_size": site.page_size, "bad_block_ids": copy.bad_block_ids}
    return Snapshot(
        site.operation.name,
        copy.tensors,
        scalars,
        live_rows=min(copy.live_rows, row_count),
        row_base=copy.row_base,
        omitted=[*copy.omitted, *site.unkept],
    )


def _problem(weight: torch.Tensor, link: HostLink, room: int) -> str | None:
    if weight.dtype not in DTYPES or weight.device != link.device:
        return "its dtype or device is not one that can be read"
    return "the weights exceed arena_size" if len(span_bytes(weight)) > room else None
