"""Says in words where a tensor is non-finite."""

from collections.abc import Iterable, Iterator

import torch

from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.reference.base import take

_PIECE = 1 << 22  # elements at a time, to keep the worker's memory small
_LISTED = 6
_HAVE_HEADS = ("mla_prefill", "mla_decode", "merge", "attention")


def in_outputs(snapshot: Snapshot) -> list[str]:
    rows = torch.tensor(snapshot.bad_rows, dtype=torch.int64)
    found = (describe(snapshot, name, rows) for name in snapshot.with_role("output"))
    return [sentence for sentence in found if sentence]


def describe(snapshot: Snapshot, name: str, rows: torch.Tensor) -> str | None:
    """One sentence on the non-finite values in these rows of an operand, if it has any."""
    saved = snapshot.tensors[name]
    if saved.tensor.dtype not in FLOATS:
        return None
    counts = {"NaN": 0, "+Inf": 0, "-Inf": 0}
    bad_rows: list[int] = []
    heads: set[int] = set()
    for numbers, values in pieces(saved, rows):
        bad = non_finite(values, allow_mask=saved.masked)
        if not bad.any():
            continue
        wrong = values.float()[bad]
        for kind, test in zip(counts, (torch.isnan, torch.isposinf, torch.isneginf), strict=True):
            counts[kind] += int(test(wrong).sum())
        bad_rows += numbers[bad.reshape(len(bad), -1).any(1)].tolist()
        if bad.dim() == 3 and snapshot.operation in _HAVE_HEADS:
            heads |= {
                (saved.head or 0) + head for head in bad.any(2).any(0).nonzero()[:, 0].tolist()
            }
    if not bad_rows:
        return None
    amounts = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    where = numbered("key" if saved.axis == "keys" else "row", bad_rows)
    return f"{name} has {amounts} in {where}{', ' + numbered('head', heads) if heads else ''}."


def pieces(saved: Saved, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Those of `rows` that were kept, a few at a time: their numbers and their values."""
    if saved.tensor.numel() and len(held := saved.held(rows)):
        for numbers in held.split(max(1, _PIECE // saved.tensor[0].numel())):
            yield numbers, take(saved, numbers)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "row 3", or "rows 0-2, 7"."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(f"{low}" if low == high else f"{low}-{high}" for low, high in runs[:_LISTED])
    more = f" and more ({len(ordered):,} in all)" if len(runs) > _LISTED else ""
    return f"{noun}{'s' * (len(ordered) > 1)} {text}{more}"
