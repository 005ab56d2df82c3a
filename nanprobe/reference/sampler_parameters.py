"""One request's sampling parameters, as a sampler snapshot holds them."""

from dataclasses import dataclass, field

import torch

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import decode
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import UnavailableError, operand, scalar, take


@dataclass(frozen=True)
class Parameters:
    """The defaults leave logits as they are."""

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
    """Those of the request that owns a row of the logits."""
    by_slot, slot = scalar(snapshot, "parameters"), str(integer_at(snapshot, "slots", row))
    if not isinstance(by_slot, dict) or slot not in by_slot:
        raise UnavailableError(f"the sampling parameters of row {row} were not kept")
    try:
        return decode(Parameters, by_slot[slot], "the snapshot")
    except IncidentError as error:
        raise UnavailableError(f"the sampling parameters of row {row} are damaged") from error


def row_of(snapshot: Snapshot, name: str, row: int) -> torch.Tensor:
    return take(operand(snapshot, name), torch.tensor([row]))[0]


def integer_at(snapshot: Snapshot, name: str, row: int) -> int:
    return int(row_of(snapshot, name, row))
