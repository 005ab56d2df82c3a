"""A sampler snapshot's evidence in words. These reach the record, so they name no token."""

import contextlib
from collections.abc import Sized
from dataclasses import fields

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import dtype_name
from nanprobe.reference.base import UnavailableError
from nanprobe.reference.sampler import Rebuilt
from nanprobe.reference.sampler_parameters import Parameters, integer_at, parameters_of, row_of
from nanprobe.reference.sampler_stages import has_garbage

_ALWAYS_QUOTED = ("temperature", "top_k", "top_p")
_QUOTED = ("min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "min_tokens")


def damage(snapshot: Snapshot, name: str, row: int) -> str:
    values = row_of(snapshot, name, row)
    kinds = {"NaN": values.isnan(), "+Inf": values.isposinf(), "-Inf": values.isneginf()}
    amounts = " and ".join(f"{int(at.sum()):,} {kind}" for kind, at in kinds.items() if at.any())
    finite = int(values.isfinite().sum())
    left = _count(finite, "finite value") if finite else "no finite value"
    return f"Row {row} of the {'logits' if name == 'output' else name} has {amounts}, and {left}."


def draw(row: int) -> str:
    return f"The sampler drew a token for row {row} that was not among its candidates."


def geometry(snapshot: Snapshot) -> list[str]:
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


def parameters(snapshot: Snapshot, row: int) -> list[str]:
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
    parts += [_count(len(items), noun) for noun, items in lists.items() if items]
    parts += ["a grammar"] * given.grammar + ["a thinking budget"] * given.thinking_budget
    return [f"The sampling parameters of row {row}: {', '.join(parts)}."]


def rebuilding(rebuilt: Rebuilt, row: int) -> list[str]:
    steps = []
    for place, (stage, logits) in enumerate(rebuilt.stages.items()):
        state = "NaN or +Inf" if has_garbage(logits) else f"{int(logits.isfinite().sum()):,}"
        is_bad = stage == rebuilt.first_bad_stage
        steps.append(f"{state} after {stage}" if place or is_bad else f"{state} at first")
        if is_bad:
            break
    lines = [f"Candidates in row {row}, rebuilt from the saved logits: {', '.join(steps)}."]
    assumed = ["the penalties applied"] * rebuilt.history.penalized
    assumed += ["the reply was one token short of a bad word"] * rebuilt.history.mid_word
    if assumed:
        lines.append(
            f"Earlier tokens are not saved, so this assumes that {' and that '.join(assumed)}. "
            "Without that, the row does not go bad in this way."
        )
    return lines


def outcome(snapshot: Snapshot, row: int) -> list[str]:
    """What the sampler made of the row, where the scan came after sampling."""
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


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
