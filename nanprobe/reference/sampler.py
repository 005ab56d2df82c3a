"""Rebuilds the sampler's work from the logits that it was given.

Its stages overwrite one copy of the logits, so nothing between the first and the last is saved.
"""

from dataclasses import dataclass

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import Reach, Stages, UnavailableError
from nanprobe.reference.sampler_parameters import integer_at, parameters_of, row_of
from nanprobe.reference.sampler_stages import History, has_garbage, is_sound, keep_top, process

# Fewest assumptions first.
_HISTORIES = (History(), History(penalized=True), History(mid_word=True), History(True, True))


@dataclass(frozen=True)
class Rebuilt:
    """One row, as the sampler was given it and after each stage."""

    stages: Stages
    history: History

    @property
    def last(self) -> torch.Tensor:
        return next(reversed(self.stages.values()))

    @property
    def first_bad_stage(self) -> str | None:
        return next((name for name, row in self.stages.items() if not is_sound(row)), None)


def rebuild(
    snapshot: Snapshot, row: int, history: History, dtype: torch.dtype = torch.float32
) -> Rebuilt:
    """The stages before top-k. The first is the mask that the input already has."""
    logits, given = row_of(snapshot, "input", row).to(dtype), parameters_of(snapshot, row)
    later = process(logits, given, integer_at(snapshot, "positions", row), history)
    return Rebuilt({"grammar" if given.grammar else "token_mask": logits, **dict(later)}, history)


def reproduce(snapshot: Snapshot, row: int) -> Rebuilt | None:
    """A rebuilding that goes bad in the way that the recorded row did, if there is one."""
    garbage = has_garbage(row_of(snapshot, "output", row))
    for history in _HISTORIES:
        rebuilt = rebuild(snapshot, row, history)
        if not is_sound(rebuilt.last) and has_garbage(rebuilt.last) == garbage:
            return rebuilt
    return None


def unmodelled(snapshot: Snapshot, row: int) -> list[str]:
    """What else may have changed this row before top-k."""
    present = {
        "a custom logits processor": snapshot.scalars.get("custom_processors"),
        "the thinking budget": parameters_of(snapshot, row).thinking_budget,
    }
    return [name for name, used in present.items() if used]


def sampler(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    """A stage has an entry if some row uses it. Masked tokens read 0 while a candidate survives.

    That keeps the contract of every reference: a non-finite value is a fault.
    """
    results = [_one_row(snapshot, row, dtype) for row in rows.tolist()]
    stages: dict[str, list[torch.Tensor]] = {}
    for result in results:
        for name, logits in result.items():
            shown = logits.nan_to_num(neginf=0) if is_sound(logits) else logits
            stages.setdefault(name, []).append(shown)
    stages["output"] = stages.pop("output")
    return {name: torch.stack(values) for name, values in stages.items()}


def reach(snapshot: Snapshot, rows: torch.Tensor) -> Reach:
    kept, exact, why = [], [], None
    for row in rows.tolist():
        try:
            given = parameters_of(snapshot, row)
        except UnavailableError as error:
            why = str(error)
            continue
        kept.append(row)
        if others := unmodelled(snapshot, row):
            why = f"it has no model of {others[0]}"
        elif given.has_penalties:
            why = "penalties depend on earlier tokens, which no snapshot holds"
        else:
            exact.append(row)
    return Reach(rows.new_tensor(kept), rows.new_tensor(exact), why)


def _one_row(snapshot: Snapshot, row: int, dtype: torch.dtype) -> Stages:
    filtered, history = snapshot.scalars.get("filtered"), History()
    if not filtered and not is_sound(row_of(snapshot, "output", row)):
        if found := reproduce(snapshot, row):
            history = found.history
        elif others := unmodelled(snapshot, row):
            raise UnavailableError(f"it has no model of {others[0]}")
    rebuilt = rebuild(snapshot, row, history, dtype)
    output = keep_top(rebuilt.last, parameters_of(snapshot, row)) if filtered else rebuilt.last
    return {**rebuilt.stages, "output": output}
