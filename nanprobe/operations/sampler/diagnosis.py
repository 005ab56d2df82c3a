"""Finds the stage of the sampler that spoiled a row, and says how.

The sentences go into the record, so none of them names a token.
"""

import contextlib
from collections.abc import Sized
from dataclasses import dataclass, fields, replace

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Cause
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import dtype_name
from nanprobe.operations.common.diagnosis import Diagnosis, Finding, describe_all
from nanprobe.operations.sampler import SAMPLER, SAMPLER_STAGE
from nanprobe.operations.sampler.reference import (
    Parameters,
    Rebuilt,
    has_garbage,
    integer_at,
    is_sound,
    parameters_of,
    rebuild,
    reproduce,
    row_of,
    unmodelled,
)
from nanprobe.text import counted, numbered

_DESCRIBED_ROWS = 3
# A stage of these is named only if rebuilding it from the request's parameters spoils the row.
_REQUESTS_OWN = (
    "grammar",
    "allowed_token_ids",
    "logit_bias",
    "min_tokens",
    "penalties",
    "bad_words",
)
_ONLY_THE_RESULT = "The masks work in place, so the row's logits from before them are lost."
_ALWAYS_QUOTED = ("temperature", "top_k", "top_p")
_QUOTED = ("min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "min_tokens")


@dataclass(frozen=True)
class Verdict(Finding):
    stage: str | None = None  # None if nothing more exact than the scan is known


def examine(snapshot: Snapshot) -> Verdict:
    """Find the stage and the cause, for the first empty row or else the first bad one."""
    rows = _held_bad_rows(snapshot)
    if not rows:
        return Verdict(Cause.UNKNOWN, ["No bad row of the logits was kept."])
    rows.sort(key=lambda row: not _is_empty(snapshot, row))
    verdicts = [_examine_row(snapshot, row) for row in rows[:_DESCRIBED_ROWS]]
    evidence = [line for verdict in verdicts for line in verdict.evidence]
    if others := set(snapshot.bad_rows) - set(rows[:_DESCRIBED_ROWS]):
        evidence.append(f"Also bad, and not examined: {numbered('row', others)}.")
    by_request = all(each.by_request for each in verdicts)
    return replace(
        verdicts[0], evidence=evidence + _describe_geometry(snapshot), by_request=by_request
    )


def _held_bad_rows(snapshot: Snapshot) -> list[int]:
    outputs = list(snapshot.outputs.values())
    rows = snapshot.bad_row_numbers
    if not outputs or {"output", "drawn_logit", "logprobs"} & set(snapshot.omitted):
        return []
    return outputs[0].held(rows).tolist()


def _is_empty(snapshot: Snapshot, row: int) -> bool:
    return "output" in snapshot.tensors and not row_of(snapshot, "output", row).isfinite().any()


def _examine_row(snapshot: Snapshot, row: int) -> Verdict:
    if _is_bad(snapshot, "output", row):
        seen, found = _describe_damage(snapshot, "output", row), _in_logits(snapshot, row)
    elif _is_bad(snapshot, "drawn_logit", row):
        seen, found = _describe_draw(row), _after_the_logits("draw", row)
    else:
        seen = _describe_damage(snapshot, "logprobs", row)
        found = _after_the_logits("logprobs", row)
    evidence = [
        seen,
        *found.evidence,
        *_describe_parameters(snapshot, row),
        *_describe_outcome(snapshot, row),
    ]
    cause = Cause.EMPTY_ROW if _is_empty(snapshot, row) else found.cause
    return Verdict(cause, evidence, by_request=found.stage in _REQUESTS_OWN, stage=found.stage)


def _is_bad(snapshot: Snapshot, name: str, row: int) -> bool:
    return name in snapshot.tensors and not is_sound(row_of(snapshot, name, row))


def _after_the_logits(stage: str, row: int) -> Verdict:
    return Verdict(
        Cause.COMPUTED, [f"The logits of row {row} were sound at every scan."], stage=stage
    )


def _in_logits(snapshot: Snapshot, row: int) -> Verdict:
    filtered = snapshot.scalars.get("filtered")
    try:
        return _in_filter(snapshot, row) if filtered else _in_processors(snapshot, row)
    except UnavailableError as error:
        reason = f"The stages cannot be rebuilt, because {error}."
        return Verdict(Cause.COMPUTED if filtered else Cause.UNKNOWN, [reason])


def _in_filter(snapshot: Snapshot, row: int) -> Verdict:
    given = parameters_of(snapshot, row)
    used = {"top_k": given.top_k > 0, "top_p": given.top_p < 1}
    stage = "_".join(name for name in used if used[name]) or None
    kept = "saved as unfiltered" if "unfiltered" in snapshot.tensors else "not saved"
    evidence = [
        f"Row {row} was sound at the scan just before top-k/top-p. That stage must keep the best "
        f"candidate, so this points to its kernel. It works in place, and its input is {kept}."
    ]
    return Verdict(Cause.COMPUTED, evidence, stage=stage)


def _in_processors(snapshot: Snapshot, row: int) -> Verdict:
    rebuilt = reproduce(snapshot, row)
    if rebuilt is None:
        others = unmodelled(snapshot, row)
        suspects = " or ".join([*others, "a defect in one of the stages' kernels"])
        reason = f"Rebuilding row {row} from its parameters does not show this. Suspect {suspects}."
        return Verdict(Cause.UNKNOWN if others else Cause.COMPUTED, [reason])
    stage, evidence = rebuilt.first_bad_stage, _describe_rebuilding(rebuilt, row)
    if stage in ("grammar", "token_mask"):
        evidence.append(_ONLY_THE_RESULT)
    if is_sound(rebuild(snapshot, row, rebuilt.history, torch.float64).last):
        return Verdict(Cause.OVERFLOW, [*evidence, "In float64 the row stays sound."], stage=stage)
    return Verdict(Cause.COMPUTED, evidence, stage=stage)


def _describe_damage(snapshot: Snapshot, name: str, row: int) -> str:
    values = row_of(snapshot, name, row)
    kinds = {"NaN": values.isnan(), "+Inf": values.isposinf(), "-Inf": values.isneginf()}
    amounts = " and ".join(f"{int(at.sum()):,} {kind}" for kind, at in kinds.items() if at.any())
    finite = int(values.isfinite().sum())
    left = counted(finite, "finite value") if finite else "no finite value"
    return f"Row {row} of the {'logits' if name == 'output' else name} has {amounts}, and {left}."


def _describe_draw(row: int) -> str:
    return f"The sampler drew a token for row {row} that was not among its candidates."


def _describe_geometry(snapshot: Snapshot) -> list[str]:
    saved = snapshot.tensors.get("output")
    if saved is None or saved.source is None:
        return []
    # The probe may have been spared the last rows, which the sampler was not.
    shape = [snapshot.scalars.get("rows", saved.source.shape[0]), *saved.source.shape[1:]]
    strides, dtype = saved.source.strides, dtype_name(saved.tensor.dtype)
    lines = [f"The logits are {dtype}, with shape {shape} and strides {strides}."]
    if strides[0] != shape[1]:
        lines.append(
            f"Their rows are not packed: the stride is {strides[0]} and the width {shape[1]}. "
            "A kernel that ignores the stride mixes neighbouring rows."
        )
    return lines


def _describe_parameters(snapshot: Snapshot, row: int) -> list[str]:
    try:
        given = parameters_of(snapshot, row)
    except UnavailableError:
        return []
    defaults = {each.name: each.default for each in fields(Parameters)}
    names = [*_ALWAYS_QUOTED, *(name for name in _QUOTED if getattr(given, name) != defaults[name])]
    parts = [f"{name} {getattr(given, name):g}" for name in names]
    lists: dict[str, Sized] = {
        "allowed token": given.allowed_token_ids,
        "biased token": given.biased_token_ids,
        "stop token": given.stop_token_ids,
        "bad word": given.bad_words,
    }
    parts += [counted(len(items), noun) for noun, items in lists.items() if items]
    parts += (["a grammar"] if given.grammar else []) + (
        ["a thinking budget"] if given.thinking_budget else []
    )
    return [f"The sampling parameters of row {row}: {', '.join(parts)}."]


def _describe_rebuilding(rebuilt: Rebuilt, row: int) -> list[str]:
    steps = []
    for place, (stage, logits) in enumerate(rebuilt.stages.items()):
        state = "NaN or +Inf" if has_garbage(logits) else f"{int(logits.isfinite().sum()):,}"
        is_bad = stage == rebuilt.first_bad_stage
        steps.append(f"{state} after {stage}" if place or is_bad else f"{state} at first")
        if is_bad:
            break
    lines = [f"Candidates in row {row}, rebuilt from the saved logits: {', '.join(steps)}."]
    assumed = ["the penalties applied"] if rebuilt.history.penalized else []
    assumed += ["the reply was one token short of a bad word"] if rebuilt.history.mid_word else []
    if assumed:
        lines.append(
            f"Earlier tokens are not saved, so this assumes that {' and that '.join(assumed)}. "
            "Without that, the row does not go bad in this way."
        )
    return lines


def _describe_outcome(snapshot: Snapshot, row: int) -> list[str]:
    """Say what the sampler drew from the row, if the scan came after the draw."""
    lines = []
    with contextlib.suppress(UnavailableError):
        name = "output" if "output" in snapshot.tensors else "unfiltered"
        token, logits = integer_at(snapshot, "sampled", row), row_of(snapshot, name, row)
        if not 0 <= token < len(logits):
            lines.append(f"The token id sampled from row {row} is outside the vocabulary.")
        elif not logits[token].isfinite():
            lines.append(f"The token sampled from row {row} has no finite logit.")
    with contextlib.suppress(UnavailableError):
        if integer_at(snapshot, "ranks", row) == 0:
            lines.append(f"The token of row {row} has rank 0. Ranks start at 1, except for a NaN.")
    return lines


def _examine_stage(snapshot: Snapshot) -> Finding:
    seen = describe_all(snapshot, snapshot.outputs, snapshot.bad_row_numbers)
    stage = snapshot.scalars.get("stage")
    is_own = set(snapshot.bad_rows) <= set(snapshot.scalars.get("extreme_rows", ()))
    seen += [f"These rows were finite before {stage}."]
    seen += ["The request's repetition penalty or logit bias is extreme."] * is_own
    return Finding(Cause.COMPUTED, seen, by_request=is_own)


DIAGNOSES = {SAMPLER: Diagnosis(decide=examine), SAMPLER_STAGE: Diagnosis(decide=_examine_stage)}
