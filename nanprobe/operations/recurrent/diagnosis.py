"""Tells a state that was already bad from one that the call spoilt."""

import torch

from nanprobe.incident import Cause
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import dtype_name
from nanprobe.operations.common.diagnosis import Diagnosis, Finding
from nanprobe.operations.recurrent import RECURRENT
from nanprobe.operations.recurrent.requests import Request, requests_of
from nanprobe.text import numbered

_NARROW = "The state is stored as float16, which ends at 65504"


def _hit(snapshot: Snapshot) -> list[Request]:
    return requests_of(snapshot, snapshot.held_bad_rows())


def _rows_read(snapshot: Snapshot, name: str) -> torch.Tensor:
    """A row reads the earlier rows of its request, through the convolution and the state."""
    bad = snapshot.held_bad_rows()
    spans = (
        torch.arange(each.rows.start, int(each.among(bad).max()) + 1) for each in _hit(snapshot)
    )
    return torch.cat([bad[:0], *spans])


def _examine_state(snapshot: Snapshot) -> Finding | None:
    is_narrow = snapshot.operand("state").tensor.dtype == torch.float16
    resumed = [each for each in _hit(snapshot) if each.context > 0]
    for request in resumed:
        peaks = _peaks_before(snapshot, request)
        if peaks.isfinite().all():
            continue
        found = [f"Before this call, {_damage(peaks)}, after {request.context:,} tokens."]
        # A decode computes its output before it rounds the state, so this shows a step late.
        is_decode = snapshot.scalars.get("phase") != "prefill"
        if is_narrow and is_decode and peaks[-1].isfinite() and not peaks.isnan().any():
            why = f"{_NARROW}, so it is inferred that the step before overflowed in storing it."
            return Finding(Cause.OVERFLOW, [*found, why])
        return Finding(Cause.CACHE, found)
    if any((_peaks_before(snapshot, each) < 0).any() for each in resumed):
        why = "The state before the call was not scanned, so it may have been bad already."
        return Finding(Cause.UNKNOWN, [why, "From now on, every request's state is scanned."])
    if is_narrow and _only_the_new_state_is_infinite(snapshot):
        return Finding(Cause.OVERFLOW, [f"The output is finite. {_NARROW}."])
    return None


def _peaks_before(snapshot: Snapshot, request: Request) -> torch.Tensor:
    """Give the peak of each head's state, and then that of the convolution's."""
    names = "state_peaks", "conv_state_peak"
    return torch.cat([snapshot.operand(name).tensor[request.place].view(-1) for name in names])


def _damage(peaks: torch.Tensor) -> str:
    heads = (~peaks[:-1].isfinite()).nonzero()[:, 0].tolist()
    parts = [f"the state of {numbered('head', heads)}"] if heads else []
    parts += [] if peaks[-1].isfinite() else ["the convolution's state"]
    return f"{' and '.join(parts)} held {'NaN' if peaks.isnan().any() else 'Inf'}"


def _only_the_new_state_is_infinite(snapshot: Snapshot) -> bool:
    rows, peaks = snapshot.held_bad_rows(), snapshot.tensors.get("new_state_peaks")
    is_clean = bool(snapshot.operand("output").take(rows).isfinite().all())
    return is_clean and peaks is not None and not peaks.take(rows).isnan().any()


def _context(snapshot: Snapshot) -> list[str]:
    resumed = [_peaks_before(snapshot, each) for each in _hit(snapshot) if each.context > 0]
    if not resumed:
        return ["These are a request's first tokens, so the call read no earlier state."]
    peaks = torch.stack(resumed)
    if not peaks.isfinite().all() or (peaks < 0).any():
        return []
    dtype = dtype_name(snapshot.operand("state").tensor.dtype)
    return [f"The {dtype} state was finite before the call, and reached {peaks[:, :-1].max():.3g}."]


DIAGNOSES = {
    RECURRENT: Diagnosis(context=_context, rows_read=_rows_read, stored_state=_examine_state)
}
