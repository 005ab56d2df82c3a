"""Assembles a hit's snapshot: the arena's contents, then the weights."""

from dataclasses import dataclass, replace

import torch

from nanprobe.device.arena import Capture
from nanprobe.device.link import Link, WeightsChangedError
from nanprobe.incident.record import SnapshotStatus
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import DTYPES
from nanprobe.numerics.strides import span_bytes, strided_view
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Hit


@dataclass(frozen=True)
class Evidence:
    site: Site
    snapshot: Snapshot
    status: SnapshotStatus


def gather(hit: Hit, capture: Capture, link: Link, weight_budget: int) -> Evidence:
    site, notes = hit.site, list(capture.omissions)
    if (capture.site, capture.step) != (site.index, hit.step.number):
        raise RuntimeError(f"the arena holds step {capture.step}, not step {hit.step.number}")
    scalars = site.scalars | dict(zip(site.value_names, capture.values, strict=False))
    if site.page_size:
        scalars |= {"page_size": site.page_size, "bad_block_ids": capture.bad_block_ids}
    snapshot = Snapshot(
        site.operation,
        capture.tensors,
        scalars,
        live_rows=min(capture.live_rows, hit.ledger.row_count),
        bad_rows=(hit.ledger.rows - capture.row_base).tolist(),
        row_base=capture.row_base,
        omitted=[*capture.omitted, *site.unkept],
    )
    if site.refine:
        site, snapshot = site.refine(snapshot)
    if site.weights:
        try:
            snapshot = _with_weights(snapshot, site, link, hit.step.epoch, weight_budget, notes)
        except WeightsChangedError:
            snapshot = replace(snapshot, omitted=[*snapshot.omitted, "the weights"])
            notes.append("The weights are left out: they were unloaded or changed after this step.")
    return Evidence(site, snapshot, SnapshotStatus("partial" if notes else "complete", notes))


def _with_weights(
    snapshot: Snapshot, site: Site, link: Link, epoch: int, budget: int, notes: list[str]
) -> Snapshot:
    assert site.weights is not None
    if link.epoch != epoch:  # in mid-reload, even looking the parameters up may fail
        raise WeightsChangedError
    tensors, omitted = dict(snapshot.tensors), list(snapshot.omitted)
    # Smallest first, so that scales are never crowded out.
    for name, weight in sorted(site.weights(snapshot).items(), key=lambda item: item[1].nbytes):
        weight = torch.atleast_1d(weight.detach())
        if weight.dtype not in DTYPES or weight.device != link.device:
            omitted.append(name)
            notes.append(f"{name} is left out: its dtype or device is not one that can be read.")
        elif len(data := span_bytes(weight)) > budget:
            omitted.append(name)
            notes.append(f"{name} is left out: the weights exceed arena_size.")
        else:
            budget -= len(data)
            copy = strided_view(link.read(data, epoch), weight.dtype, weight.shape, weight.stride())
            tensors[name] = Saved(copy, "weight")
    return replace(snapshot, tensors=tensors, omitted=omitted)
