"""Rebuilds the sampler's work, stage by stage, from the logits that it was given.

The real stages overwrite one copy of the logits, so a snapshot holds nothing between the first
stage and the last.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from nanprobe.errors import IncidentError, UnavailableError
from nanprobe.incident.decoding import decode
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.reference import Reach, Reference, Stages
from nanprobe.operations.sampler import SAMPLER


@dataclass(frozen=True)
class Parameters:
    """A request's sampling parameters. The defaults leave the logits as they are."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    allowed_token_ids: list[int] = field(default_factory=list)
    biased_token_ids: list[int] = field(default_factory=list)
    biases: list[str] = field(default_factory=list)  # as text, since strict JSON has no Inf
    min_tokens: int = 0
    prompt_len: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    bad_words: list[list[int]] = field(default_factory=list)
    grammar: bool = False
    thinking_budget: bool = False

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


def parameters_of(snapshot: Snapshot, row: int) -> Parameters:
    """Look up the parameters of the request that owns a row of the logits."""
    by_slot, slot = snapshot.scalar("parameters"), str(integer_at(snapshot, "slots", row))
    if not isinstance(by_slot, dict) or slot not in by_slot:
        raise UnavailableError(f"the sampling parameters of row {row} were not kept")
    try:
        return decode(Parameters, by_slot[slot], "the snapshot")
    except IncidentError as error:
        raise UnavailableError(f"the sampling parameters of row {row} are damaged") from error


def row_of(snapshot: Snapshot, name: str, row: int) -> torch.Tensor:
    return snapshot.operand(name).take(torch.tensor([row]))[0]


def integer_at(snapshot: Snapshot, name: str, row: int) -> int:
    return int(row_of(snapshot, name, row))


class History(NamedTuple):
    """Stands in for the request's earlier tokens, which no snapshot holds."""

    penalized: bool = False  # every token has occurred once
    mid_word: bool = False  # every bad word lacks only its last token


def has_garbage(logits: torch.Tensor) -> bool:
    return bool((logits.isnan() | logits.isposinf()).any())


def is_sound(logits: torch.Tensor) -> bool:
    """Whether a row can be sampled: it has a candidate, and no NaN or +Inf."""
    return bool(logits.isfinite().any()) and not has_garbage(logits)


def process(
    logits: torch.Tensor, given: Parameters, position: int, history: History
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each stage before top-k that this request uses, with the row after it."""
    if given.allowed_token_ids:
        logits = logits.where(_among(logits, given.allowed_token_ids), -torch.inf)
        yield "allowed_token_ids", logits
    if given.biased_token_ids:
        biases = _rounded(logits, [float(bias) for bias in given.biases])
        logits = logits.index_add(0, torch.tensor(given.biased_token_ids), biases)
        yield "logit_bias", logits
    if given.min_tokens and position + 1 < given.prompt_len + given.min_tokens:
        unstoppable = logits.masked_fill(_among(logits, given.stop_token_ids), -torch.inf)
        # vLLM lets a reply stop early when its grammar allows nothing else.
        if unstoppable.isfinite().any() or not given.grammar:
            logits = unstoppable
        yield "min_tokens", logits
    if given.has_penalties:
        logits = _penalize(logits, given) if history.penalized else logits
        yield "penalties", logits
    if given.bad_words:
        banned = [word[-1] for word in given.bad_words if len(word) == 1 or history.mid_word]
        logits = logits.masked_fill(_among(logits, banned), -torch.inf)
        yield "bad_words", logits
    if given.temperature not in (0, 1):
        logits = logits / _rounded(logits, given.temperature)
        yield "temperature", logits
    if given.min_p:
        floor = logits.max() + _rounded(logits, given.min_p).log()
        yield "min_p", logits.masked_fill(logits < floor, -torch.inf)


def keep_top(logits: torch.Tensor, given: Parameters) -> torch.Tensor:
    """Apply top-k and then top-p. Neither can remove the best candidate."""
    ranked, order = logits.sort(descending=True)
    if 0 < given.top_k < len(ranked):
        ranked[given.top_k :] = -torch.inf
    if given.top_p < 1:
        mass_so_far = ranked.softmax(0).cumsum(0)
        ranked[1:].masked_fill_(mass_so_far[:-1] >= given.top_p, -torch.inf)
    return logits.scatter(0, order, ranked)


def _penalize(logits: torch.Tensor, given: Parameters) -> torch.Tensor:
    penalty = _rounded(logits, given.repetition_penalty)
    scaled = logits * torch.where(logits > 0, 1 / penalty, penalty)
    return scaled - given.frequency_penalty - given.presence_penalty


def _among(logits: torch.Tensor, token_ids: list[int]) -> torch.Tensor:
    return torch.isin(torch.arange(len(logits)), torch.tensor(token_ids, dtype=torch.int64))


def _rounded(logits: torch.Tensor, value: float | list[float]) -> torch.Tensor:
    """Round a parameter to the working dtype, in which it may become 0 or Inf."""
    return torch.tensor(value, dtype=torch.float64).to(logits.dtype)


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
    """Run the stages before top-k. The first is the mask that the input already has."""
    logits, given = row_of(snapshot, "input", row).to(dtype), parameters_of(snapshot, row)
    later = process(logits, given, integer_at(snapshot, "positions", row), history)
    return Rebuilt({"grammar" if given.grammar else "token_mask": logits, **dict(later)}, history)


def reproduce(snapshot: Snapshot, row: int) -> Rebuilt | None:
    """Find a rebuilding that goes bad as the recorded row did, if there is one."""
    garbage = has_garbage(row_of(snapshot, "output", row))
    for history in _HISTORIES:
        rebuilt = rebuild(snapshot, row, history)
        if not is_sound(rebuilt.last) and has_garbage(rebuilt.last) == garbage:
            return rebuilt
    return None


def unmodelled(snapshot: Snapshot, row: int) -> list[str]:
    """List what else may have changed this row before top-k."""
    present = {
        "a custom logits processor": snapshot.scalars.get("custom_processors"),
        "the thinking budget": parameters_of(snapshot, row).thinking_budget,
    }
    return [name for name, used in present.items() if used]


def _sampler(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    """Compute the stages that some row uses. Masked tokens are 0 while a candidate is left.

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


def _rows_with_parameters(snapshot: Snapshot, rows: torch.Tensor) -> Reach:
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


REFERENCES = {SAMPLER: Reference(_sampler, _rows_with_parameters, masks_are_zero=True)}
