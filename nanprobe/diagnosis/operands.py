"""Looks for non-finite values in what the bad rows read. Other requests' rows do not count."""

import torch

from nanprobe.diagnosis.damage import describe
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import prefill


def bad_inputs(snapshot: Snapshot) -> list[str]:
    names = [name for name in snapshot.with_role("input") if not snapshot.is_overwritten(name)]
    return [f"The operand {sentence}" for sentence in scan(snapshot, names)]


def missing(snapshot: Snapshot) -> list[str]:
    """Why finite operands cannot be claimed, if they cannot."""
    inputs = snapshot.with_role("input")
    if not inputs:
        return ["No input of this site was kept, so the fault may have arisen before it."]
    if lost := [name for name in inputs if snapshot.is_overwritten(name)]:
        return [f"The op ran in place and overwrote {lost[0]}, which may have been bad already."]
    if absent := ", ".join(snapshot.omitted):
        return [f"The saved operands are finite, but these could not be examined: {absent}."]
    return []


def scan(snapshot: Snapshot, names: list[str]) -> list[str]:
    found = (describe(snapshot, name, _rows_read(snapshot, name)) for name in names)
    return [sentence for sentence in found if sentence]


def _rows_read(snapshot: Snapshot, name: str) -> torch.Tensor:
    saved, bad = snapshot.tensors[name], torch.tensor(snapshot.bad_rows, dtype=torch.int64)
    everything = saved.row_numbers()
    if saved.axis == "keys" and {"cu_seqlens_q", "cu_seqlens_k"} <= snapshot.tensors.keys():
        read = torch.zeros(len(everything), dtype=torch.bool)
        for _, _, keys in prefill.requests(snapshot, bad):
            read |= (everything >= keys.start) & (everything < keys.stop)
        return everything[read]
    return bad if saved.axis == "rows" else everything
