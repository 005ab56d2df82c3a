"""Which stage of the sampler spoiled a row, and how."""

from dataclasses import dataclass

import torch

from nanprobe.diagnosis import sampler_wording as wording
from nanprobe.diagnosis.damage import numbered
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import UnavailableError
from nanprobe.reference.sampler import rebuild, reproduce, unmodelled
from nanprobe.reference.sampler_parameters import parameters_of, row_of
from nanprobe.reference.sampler_stages import is_sound

_DESCRIBED_ROWS = 3
_ONLY_THE_RESULT = "The masks work in place, so the row's logits from before them are lost."


@dataclass(frozen=True)
class Verdict:
    stage: str | None  # None if nothing more exact than the scan is known
    cause: str
    evidence: list[str]


def examine(snapshot: Snapshot) -> Verdict:
    """The stage and the cause are those of one row: the first empty one, or else the first."""
    rows = _held_bad_rows(snapshot)
    if not rows:
        return Verdict(None, "unknown", ["No bad row of the logits was kept."])
    rows.sort(key=lambda row: not _is_empty(snapshot, row))
    verdicts = [_examine_row(snapshot, row) for row in rows[:_DESCRIBED_ROWS]]
    evidence = [line for verdict in verdicts for line in verdict.evidence]
    if others := set(snapshot.bad_rows) - set(rows[:_DESCRIBED_ROWS]):
        evidence.append(f"Also bad, and not examined: {numbered('row', others)}.")
    return Verdict(verdicts[0].stage, verdicts[0].cause, evidence + wording.geometry(snapshot))


def _held_bad_rows(snapshot: Snapshot) -> list[int]:
    outputs = list(snapshot.with_role("output").values())
    rows = torch.tensor(snapshot.bad_rows, dtype=torch.int64)
    if not outputs or {"output", "drawn_logit", "logprobs"} & set(snapshot.omitted):
        return []
    return outputs[0].held(rows).tolist()


def _is_empty(snapshot: Snapshot, row: int) -> bool:
    return "output" in snapshot.tensors and not row_of(snapshot, "output", row).isfinite().any()


def _examine_row(snapshot: Snapshot, row: int) -> Verdict:
    if _is_bad(snapshot, "output", row):
        seen, found = wording.damage(snapshot, "output", row), _in_logits(snapshot, row)
    elif _is_bad(snapshot, "drawn_logit", row):
        seen, found = wording.draw(row), _after_the_logits("draw", row)
    else:
        seen, found = wording.damage(snapshot, "logprobs", row), _after_the_logits("logprobs", row)
    evidence = [
        seen,
        *found.evidence,
        *wording.parameters(snapshot, row),
        *wording.outcome(snapshot, row),
    ]
    return Verdict(found.stage, "empty_row" if _is_empty(snapshot, row) else found.cause, evidence)


def _is_bad(snapshot: Snapshot, name: str, row: int) -> bool:
    return name in snapshot.tensors and not is_sound(row_of(snapshot, name, row))


def _after_the_logits(stage: str, row: int) -> Verdict:
    return Verdict(stage, "computed", [f"The logits of row {row} were sound at every scan."])


def _in_logits(snapshot: Snapshot, row: int) -> Verdict:
    filtered = snapshot.scalars.get("filtered")
    try:
        return _in_filter(snapshot, row) if filtered else _in_processors(snapshot, row)
    except UnavailableError as error:
        reason = f"The stages cannot be rebuilt, because {error}."
        return Verdict(None, "computed" if filtered else "unknown", [reason])


def _in_filter(snapshot: Snapshot, row: int) -> Verdict:
    given = parameters_of(snapshot, row)
    used = {"top_k": given.top_k > 0, "top_p": given.top_p < 1}
    stage = "_".join(name for name in used if used[name]) or None
    kept = "saved as unfiltered" if "unfiltered" in snapshot.tensors else "not saved"
    evidence = [
        f"Row {row} was sound at the scan just before top-k/top-p. That stage must keep the best "
        f"candidate, so its kernel is at fault. It works in place, and its input is {kept}."
    ]
    return Verdict(stage, "computed", evidence)


def _in_processors(snapshot: Snapshot, row: int) -> Verdict:
    rebuilt = reproduce(snapshot, row)
    if rebuilt is None:
        others = unmodelled(snapshot, row)
        suspects = " or ".join([*others, "a defect in one of the stages' kernels"])
        reason = f"Rebuilding row {row} from its parameters does not show this. Suspect {suspects}."
        return Verdict(None, "unknown" if others else "computed", [reason])
    stage, evidence = rebuilt.first_bad_stage, wording.rebuilding(rebuilt, row)
    if stage in ("grammar", "token_mask"):
        evidence.append(_ONLY_THE_RESULT)
    if is_sound(rebuild(snapshot, row, rebuilt.history, torch.float64).last):
        return Verdict(stage, "overflow", [*evidence, "In float64 the row stays sound."])
    return Verdict(stage, "computed", evidence)
