"""Assembles a snapshot: the arena's contents, then the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from nanprobe.device.arena import Capture
from nanprobe.device.link import Link, WeightsChangedError
from nanprobe.errors import log_failure
from nanprobe.incident.record import SnapshotStatus
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import DTYPES, FLOATS, non_finite
from nanprobe.numerics.strides import span_bytes, strided_view
from nanprobe.reference.base import take
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Borrowed, Hit, Step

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
class Evidence:
    site: Site
    snapshot: Snapshot
    status: SnapshotStatus
    rows: list[int] = field(default_factory=list)  # of a healthy call: those with their weights


def gather(hit: Hit, capture: Capture, link: Link, weight_budget: int) -> Evidence:
    # A site's later call in the same step adds its rows to the hit, though not to the arena.
    rows, count = hit.ledger.rows - capture.row_base, hit.ledger.row_count
    snapshot = _snapshot(hit.site, hit.step, capture, count)
    snapshot = replace(snapshot, bad_rows=rows[(rows >= 0) & (rows < count)].tolist())
    site, snapshot = hit.site.refine(snapshot) if hit.site.refine else (hit.site, snapshot)
    return _complete(site, snapshot, capture, link, hit.step.epoch, weight_budget)


def gather_healthy(
    call: Borrowed, capture: Capture, most_rows: int, link: Link, weight_budget: int
) -> Evidence:
    """Keeps the weights of a few rows, spread over those that were copied."""
    first = next(iter(capture.tensors.values()))  # the output, where there is one
    count = first.source.shape[0] if first.source else len(first.tensor)
    snapshot = _snapshot(call.site, call.step, capture, count)
    rows = first.row_numbers()[: max(snapshot.live_rows - first.first_row, 0)]
    rows = rows[torch.linspace(0, len(rows) - 1, min(most_rows, len(rows))).long()]
    # Those of a request that was hit earlier are bad, and are not news.
    damage = non_finite(take(first, rows), allow_mask=first.masked)
    wanted = rows[~damage.reshape(len(rows), -1).any(1)].tolist() if len(rows) else []
    site, snapshot = call.site.refine(snapshot) if call.site.refine else (call.site, snapshot)
    # A site chooses weights for the bad rows, so for that while the wanted ones stand in.
    asking = replace(snapshot, bad_rows=wanted)
    evidence = _complete(site, asking, capture, link, call.step.epoch, weight_budget)
    return replace(evidence, snapshot=replace(evidence.snapshot, bad_rows=[]), rows=wanted)


def _snapshot(site: Site, step: Step, capture: Capture, row_count: int) -> Snapshot:
    if (capture.site, capture.step) != (site.index, step.number):
        raise RuntimeError(f"the arena holds step {capture.step}, not step {step.number}")
    scalars = site.scalars | dict(zip(site.value_names, capture.values, strict=False))
    if site.step_scalars:
        scalars |= site.step_scalars(step.batch)
    if site.page_size:
        scalars |= {"page_size": site.page_size, "bad_block_ids": capture.bad_block_ids}
    return Snapshot(
        site.operation,
        capture.tensors,
        scalars,
        live_rows=min(capture.live_rows, row_count),
        row_base=capture.row_base,
        omitted=[*capture.omitted, *site.unkept],
    )


def _complete(
    site: Site, snapshot: Snapshot, capture: Capture, link: Link, epoch: int, budget: int
) -> Evidence:
    notes = list(capture.omissions)
    if site.weights:
        try:
            snapshot = _with_weights(snapshot, site, link, epoch, budget, notes)
        except WeightsChangedError:
            snapshot = replace(snapshot, omitted=[*snapshot.omitted, "the weights"])
            notes.append("The weights are left out: they were unloaded or changed after this step.")
    return Evidence(site, snapshot, SnapshotStatus("partial" if notes else "complete", notes))


def _with_weights(
    snapshot: Snapshot, site: Site, link: Link, epoch: int, budget: int, notes: list[str]
) -> Snapshot:
    asked: set[str] = set()
    room = budget
    while True:
        selection = _select(snapshot, site, link, epoch)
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
            copy = strided_view(link.read(data, epoch), weight.dtype, weight.shape, weight.stride())
            tensors[name] = Saved(copy, "weight")
        snapshot = replace(snapshot, tensors=tensors, omitted=omitted)
        if not selection.ask_again or WEIGHT_BUDGET in snapshot.scalars:
            return snapshot
        snapshot = replace(snapshot, scalars=snapshot.scalars | {WEIGHT_BUDGET: budget})


def _select(snapshot: Snapshot, site: Site, link: Link, epoch: int) -> Selection:
    assert site.weights is not None
    # In mid-reload, even looking the parameters up may fail.
    if link.epoch != epoch:
        raise WeightsChangedError
    try:
        weights = site.weights(snapshot)
    except Exception:
        if link.epoch != epoch:
            raise WeightsChangedError from None
        log_failure("looking up a site's weights")
        failed = Selection({})
        failed.missing.append("the weights")
        failed.notes.append("Weights are left out: looking them up failed. See the server's log.")
        return failed
    return weights if isinstance(weights, Selection) else Selection(weights)


def _problem(weight: torch.Tensor, link: Link, room: int) -> str | None:
    if weight.dtype not in DTYPES or weight.device != link.device:
        return "its dtype or device is not one that can be read"
    return "the weights exceed arena_size" if len(span_bytes(weight)) > room else None
