"""Looks for a weight or scale that explains the fault: non-finite, or zero where it divides.

Any other zero is innocent. A block of zeros has a zero scale, and multiplying by it is harmless.
"""

import re
from collections.abc import Iterator

import torch

from nanprobe.diagnosis.damage import describe, numbered
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, magnitudes, non_finite
from nanprobe.reference import routing
from nanprobe.reference.base import UnavailableError

_EXPERTS = "experts."
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.(.+)")


def bad_weights(snapshot: Snapshot) -> list[str]:
    names = list(snapshot.with_role("weight"))
    unread = [name for name in names if _is_unread(snapshot, name)]
    found = [line for name in names if name not in unread for line in _faults(snapshot, name)]
    if not found:
        return []
    # The kernel's scales are derived from these, which bear the checkpoint's names.
    sources = (line for name in unread for line in _faults(snapshot, name))
    return [
        *(f"The parameter {line}" for line in found),
        *(f"As loaded from the checkpoint, {line}" for line in sources),
    ]


def _is_unread(snapshot: Snapshot, name: str) -> bool:
    return _ONE_EXPERT.sub(r"experts.\2", name) in snapshot.scalars.get("unread", [])


def _faults(snapshot: Snapshot, name: str) -> Iterator[str]:
    tensor = snapshot.tensors[name].tensor
    if tensor.dtype not in FLOATS:
        return
    is_moe, is_source = snapshot.operation == "moe", _is_unread(snapshot, name)
    one = _ONE_EXPERT.fullmatch(name) if is_moe else None
    divides = (is_source and not one) or name in snapshot.scalars.get("divisors", [])
    zero = "is zero" if is_source else "divides, and is zero"
    if is_moe and not one and (name.startswith(_EXPERTS) or name == routing.BIAS):
        # A bias of -inf switches its expert off.
        tests = {"is non-finite": non_finite(tensor, allow_mask=name == routing.BIAS)}
        if divides:
            tests[zero] = magnitudes(tensor) == 0
        for what, wrong in tests.items():
            if wrong.any() and (whose := _owners(snapshot, name, wrong, is_source)):
                yield f"{name.removeprefix(_EXPERTS)} {what} for {whose}."
        return
    if sentence := describe(snapshot, name, torch.arange(len(tensor))):
        yield f"{one[2]} of expert {one[1]}{sentence.removeprefix(name)}" if one else sentence
    if divides and (magnitudes(tensor) == 0).any():
        yield f"{name} {zero}."


def _owners(snapshot: Snapshot, name: str, wrong: torch.Tensor, is_source: bool) -> str | None:
    """The experts with a wrong entry, unless the bad rows used none of them."""
    entries = set(wrong.reshape(len(wrong), -1).any(1).nonzero()[:, 0].tolist())
    if name == routing.BIAS:  # it takes part in every row's choice
        return numbered("expert", entries)
    try:
        places = routing.local_places(snapshot)
    except UnavailableError:
        return "an expert of this rank"
    if len(wrong) == snapshot.scalars["local_experts"]:
        entries = {expert for expert, place in places.items() if place in entries}
    elif len(wrong) != snapshot.scalars.get("experts"):
        return "all experts"
    if is_source:  # one expert's activation scale can become every expert's
        return numbered("expert", entries)
    try:
        used = set().union(*routing.experts_of_bad_rows(snapshot).values())
    except UnavailableError:
        return numbered("expert", entries)
    # Some kernels read one expert's activation scale for all of them.
    if name in snapshot.scalars.get("common_scales", []) or entries & used:
        return numbered("expert", entries & used or entries)
    return None
