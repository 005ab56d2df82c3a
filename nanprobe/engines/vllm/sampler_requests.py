"""Remembers each request's sampling parameters until the writer may need them.

vLLM keeps them in tables that the next request overwrites. Noting them as each request arrives
costs a step nothing, and keeps the tables out of the probe.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from nanprobe.reference.sampler_parameters import Parameters

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

_REMEMBERED = 16  # for each slot


class _Tenant(NamedTuple):
    arrival: int
    given: SamplingParams
    prompt_len: int


class Arrivals:
    """The latest requests in each of the runner's slots."""

    def __init__(self) -> None:
        self.count = 0
        # Newest first. Each tuple is replaced, never changed: two threads read it.
        self._tenants: dict[int, tuple[_Tenant, ...]] = {}

    def add(self, slot: int, given: SamplingParams, prompt_len: int) -> None:
        self.count += 1
        earlier = self._tenants.get(slot, ())[: _REMEMBERED - 1]
        self._tenants[slot] = (_Tenant(self.count, given, prompt_len), *earlier)

    def parameters(self, slots: Iterable[int], count: int) -> dict[str, Any]:
        """As they were after `count` arrivals. A slot that is forgotten is left out."""
        found = {}
        for slot in set(slots):
            tenants = (each for each in self._tenants.get(slot, ()) if each.arrival <= count)
            if tenant := next(tenants, None):
                found[str(slot)] = asdict(_translate(tenant.given, tenant.prompt_len))
        return found


def _translate(given: SamplingParams, prompt_len: int) -> Parameters:
    biases = given.logit_bias or {}
    return Parameters(
        temperature=float(given.temperature),
        top_k=max(given.top_k, 0),
        top_p=float(given.top_p),
        min_p=float(given.min_p),
        repetition_penalty=float(given.repetition_penalty),
        frequency_penalty=float(given.frequency_penalty),
        presence_penalty=float(given.presence_penalty),
        allowed_token_ids=list(given.allowed_token_ids or ()),
        biased_token_ids=list(biases),
        biases=[repr(float(bias)) for bias in biases.values()],
        min_tokens=given.min_tokens,
        prompt_len=prompt_len,
        stop_token_ids=sorted(given.all_stop_token_ids) if given.min_tokens else [],
        bad_words=[list(word) for word in given.bad_words_token_ids or ()],
        grammar=given.structured_outputs is not None,
        # 0.18 has no such parameter.
        thinking_budget=getattr(given, "thinking_token_budget", None) is not None,
    )
