"""Computes a recurrent layer one token at a time, from each request's state before the call."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.reference import Reach, Reference, Stages, marker, require_room
from nanprobe.operations.recurrent import RECURRENT, Rule
from nanprobe.operations.recurrent.requests import Request, requests_of

_TOKENS = 256  # at a time, to keep the worker's memory small
_L2_EPSILON = 1e-6
_ROUNDING = 0.02  # of a head's output if nothing in it cancelled: what bfloat16 may lose
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "swish": silu,
    "sigmoid": torch.sigmoid,
    None: lambda x: x,
}
_LOST = "the call overwrote the state that it started from"


class _Tokens(NamedTuple):
    """What the update reads for each token, as [tokens, heads, ...]."""

    convolved: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    kept: Tensor  # the share of the state that survives, for the head or for each key channel
    rate: Tensor  # at which the token is written


def _reach(snapshot: Snapshot, rows: Tensor) -> Reach:
    first = snapshot.operand("x").first_row
    whole = (each for each in requests_of(snapshot, rows) if each.rows.start >= first)
    found = torch.cat([rows[:0], *(each.among(rows) for each in whole if not each.has_lost_state)])
    return Reach(found, found, _LOST)


def _evaluate(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    stages = _all_stages(snapshot, rows, dtype)
    del stages["uncancelled"]
    return stages


def _all_stages(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    found = [
        stages
        for request in requests_of(snapshot, rows)
        for stages in _follow(snapshot, request, request.among(rows).tolist(), dtype)
    ]
    stages = {name: torch.stack([each[name] for each in found]) for name in found[0]}
    if "gate" in snapshot.tensors:  # the kernel has the layer's gated norm in it
        before = stages["before_norm"] = stages.pop("output")
        size = (before.square().mean(-1, keepdim=True) + snapshot.scalar("norm_eps")).rsqrt()
        gate = _ACTIVATIONS[snapshot.scalar("gate_activation")]
        factor = gate(snapshot.rows_of("gate", rows, dtype))
        factor *= _weight(snapshot, "norm.weight", dtype)
        stages["uncancelled"] *= (size * factor).square().mean(-1).sqrt()
        stages["output"] = before * size * factor
    if (head := snapshot.operand("output").head) is not None:
        stages |= {name: stages[name][:, head : head + 1] for name in ("uncancelled", "output")}
    return stages


def _follow(
    snapshot: Snapshot, request: Request, wanted: list[int], dtype: torch.dtype
) -> Iterator[Stages]:
    """Run a request up to its last wanted row, and give the stages of each wanted one."""
    state, history = _starting_state(snapshot, request, dtype)
    is_mamba, remaining = snapshot.scalar("rule") == Rule.MAMBA2, set(wanted)
    for rows in torch.arange(request.rows.start, wanted[-1] + 1).split(_TOKENS):
        window = torch.cat([history, snapshot.input_rows("x", rows, dtype)])
        history, tokens = window[len(rows) :], _prepare(snapshot, window, rows)
        for row, convolved, q, k, v, kept, rate in zip(rows.tolist(), *tokens, strict=True):
            state *= kept[:, None]
            # The delta rule writes only what the state does not yet recall for this key.
            news = v if is_mamba else v - (state @ k[..., None])[..., 0]
            state.baddbmm_((news * rate)[..., None], k[:, None])
            if row in remaining:
                output = (state @ q[..., None])[..., 0]
                if is_mamba:
                    output += v * _weight(snapshot, "D", dtype)[:, None]
                yield {
                    "convolution": convolved,
                    "state": marker(state.flatten(1)),
                    "uncancelled": (state * q[:, None]).flatten(1).norm(dim=1),
                    "output": output,
                }


def _starting_state(
    snapshot: Snapshot, request: Request, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shapes = [snapshot.operand(name).tensor.shape[1:] for name in ("state", "conv_state")]
    for shape in shapes:
        require_room(*shape)
    state, history = (
        snapshot.operand(name).tensor[request.entry].to(dtype, copy=True)
        if request.context > 0
        else torch.zeros(shape, dtype=dtype)
        for name, shape in zip(("state", "conv_state"), shapes, strict=True)
    )
    return state, history


def _prepare(snapshot: Snapshot, window: Tensor, rows: Tensor) -> _Tokens:
    """Convolve `window`, which is the rows' input after that of the tokens before them."""
    dtype, rule = window.dtype, snapshot.scalar("rule")
    taps = _weight(snapshot, "conv1d.weight", dtype).flatten(1).T
    convolved = torch.stack([window[at : at + len(rows)] * tap for at, tap in enumerate(taps)])
    bias = snapshot.optional_weight("conv1d.bias")
    convolved = convolved.sum(0) + (0 if bias is None else bias.to(dtype))
    convolved = _ACTIVATIONS[snapshot.scalar("activation")](convolved)

    heads, values, keys = snapshot.operand("state").tensor.shape[1:]
    key_channels = (convolved.shape[1] - heads * values) // 2
    if rule == Rule.MAMBA2:  # which calls them x, B and C
        v, k, q = convolved.split([heads * values, key_channels, key_channels], 1)
    else:
        q, k, v = convolved.split([key_channels, key_channels, heads * values], 1)
    q, k = (
        each.unflatten(1, (-1, keys)).repeat_interleave(heads * keys // key_channels, 1)
        for each in (q, k)
    )
    v = v.unflatten(1, (heads, values))

    decay = snapshot.input_rows("decay", rows, dtype).reshape(len(rows), heads, -1)
    decay = decay + _weight(snapshot, "dt_bias", dtype).reshape(heads, -1)
    if rule == Rule.MAMBA2:
        step = softplus(decay)
        log_kept = step * _weight(snapshot, "A", dtype)[:, None]
        return _Tokens(convolved, q, k, v, log_kept.exp(), step)
    speed = _weight(snapshot, "A_log", dtype).reshape(heads, 1).exp()
    bound = snapshot.scalars.get("lower_bound")
    log_kept = -speed * softplus(decay) if bound is None else bound * (speed * decay).sigmoid()
    rate = snapshot.input_rows("beta", rows, dtype).sigmoid()
    rate *= snapshot.scalars.get("beta_scale", 1)
    q, k = (each * (each.square().sum(2, keepdim=True) + _L2_EPSILON).rsqrt() for each in (q, k))
    return _Tokens(convolved, q * keys**-0.5, k, v, log_kept.exp(), rate[..., None])


def _weight(snapshot: Snapshot, name: str, dtype: torch.dtype) -> Tensor:
    return snapshot.operand(name).tensor.to(dtype)


def _only_cancels(snapshot: Snapshot, rows: Tensor) -> Tensor:
    """Flag the rows whose error, though large beside the output, is within rounding.

    A query that is nearly orthogonal to the state gives a head an output of almost 0. What rounding
    leaves of it is arbitrary, and a norm then scales that up.
    """
    stages = _all_stages(snapshot, rows, torch.float32)
    errors: Tensor = (snapshot.rows_of("output", rows, torch.float32) - stages["output"]).norm(
        dim=2
    )
    return (errors <= _bound(stages)).all(1)


def _rounding(snapshot: Snapshot, rows: Tensor) -> Tensor:
    return _bound(_all_stages(snapshot, rows, torch.float32))


def _bound(stages: Stages) -> Tensor:
    sizes: Tensor = stages["uncancelled"] + stages["output"].norm(dim=2)
    return _ROUNDING * sizes


REFERENCES = {RECURRENT: Reference(_evaluate, _reach, near_ties=_only_cancels, rounding=_rounding)}
