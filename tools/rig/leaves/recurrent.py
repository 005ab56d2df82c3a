"""Stand-ins for the recurrent kernels that are not written in Triton. They go token by token."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu

from rig.leaves.injection import Call, Rows


@dataclass(frozen=True)
class Checkpoints:
    """The states that FlashInfer saves on its way through a prefill, for the prefix cache."""

    state_checkpoints: Tensor | None
    checkpoint_cu_starts: Tensor | None
    checkpoint_every_n_tokens: int
    checkpoint_state_indices: Tensor | None

    def offer(self, request: int, tokens: int, state: Tensor) -> None:
        if self.state_checkpoints is None or tokens % self.checkpoint_every_n_tokens:
            return
        assert self.checkpoint_cu_starts is not None
        row = int(self.checkpoint_cu_starts[request]) + tokens // self.checkpoint_every_n_tokens - 1
        if self.checkpoint_state_indices is not None:
            row = int(self.checkpoint_state_indices[row])
        if row >= 0:
            self.state_checkpoints[row] = state


@dataclass(frozen=True)
class Gates:
    """What KDA's kernels make the decay from."""

    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float

    def decay(self, raw: Tensor) -> Tensor:
        speeds = self.A_log.exp()[:, None]
        return (self.lower_bound * (speeds * (raw + self.dt_bias.view_as(raw[0]))).sigmoid()).exp()


def _delta_rule(state: Tensor, *tokens: Tensor) -> Iterator[Tensor]:
    """Updates `state` in place, and yields each token's output. Takes q, k, v, decay and beta."""
    for q, k, v, decay, beta in zip(*(each.float() for each in tokens), strict=True):
        q, k = (each.repeat_interleave(len(v) // len(each), 0) for each in (q, k))
        state *= decay.view(len(v), 1, -1)
        error = (v - torch.einsum("hvk,hk->hv", state, k)) * beta[:, None]
        state += torch.einsum("hv,hk->hvk", error, k)
        yield torch.einsum("hvk,hk->hv", state, q) * q.shape[1] ** -0.5


def corrupt_prefill(call: Call, output: Tensor, starts: Tensor, states: Tensor) -> None:
    ends = starts[1:].contiguous()
    rows = Rows(live=range(int(ends[-1])))
    call.corrupt(output, rows, state=lambda row: states[torch.searchsorted(ends, row, right=True)])


def gdn_prefill(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    output: Tensor | None,
    checkpoints: Checkpoints,
) -> tuple[Tensor, Tensor]:
    output, states = torch.empty_like(v) if output is None else output, initial_state.clone()
    for request, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        tokens = (each[start:stop] for each in (q, k, v, g, beta))
        for done, row in enumerate(_delta_rule(states[request], *tokens)):
            output[start + done] = row
            checkpoints.offer(request, done + 1, states[request])
    corrupt_prefill(call, output, cu_seqlens, states)
    return output, states


def kda_prefill(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    gates: Gates,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
    final_state: Tensor,
    checkpoint_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    q, k = (normalize(each[0].float(), dim=2) for each in (q, k))
    operands = q, k, v[0], gates.decay(g[0]), beta[0].float().sigmoid()
    for request, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = initial_state[request].to(torch.float32, copy=True)
        for done, row in enumerate(_delta_rule(state, *(each[start:stop] for each in operands))):
            out[0, start + done] = row
            if checkpoint_offsets is not None and checkpoint_offsets[request] == done + 1:
                assert checkpoint_state is not None
                checkpoint_state[request] = state
        final_state[request] = state
    corrupt_prefill(call, out[0], cu_seqlens, final_state)
    return out, final_state


def kda_decode(
    call: Call,
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    gates: Gates,
    state_indices: Tensor,
    state: Tensor,
    out: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
) -> Tensor:
    """The convolution, the update and the gated norm in one. `weight` is [3, taps, channels]."""
    live = state_indices.gt(0).nonzero()[:, 0].tolist()
    for row in live:
        slot, own = int(state_indices[row]), slice(row, row + 1)
        window = torch.cat([conv_state[slot], x[row, :, None]], 1)
        conv_state[slot] = window[:, 1:]
        mixed = silu((window.float() * weight.mT.flatten(0, 1)).sum(1))
        q, k, v = mixed.view(3, 1, *out.shape[2:])
        decay, beta = gates.decay(raw_g[0, own]), raw_beta[0, own].float().sigmoid()
        [found] = _delta_rule(state[slot], normalize(q, dim=2), normalize(k, dim=2), v, decay, beta)
        found = torch.rms_norm(found, found.shape[1:], norm_weight.float(), norm_eps)
        out[0, row] = found * output_gate[row].float().sigmoid()
    padding = sorted({*range(len(x))} - {*live})
    call.corrupt(out[0], Rows(live, padding=padding), state=lambda row: state[state_indices[row]])
    return out
