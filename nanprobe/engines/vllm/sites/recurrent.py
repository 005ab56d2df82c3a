"""Recurrent layers: GDN, KDA and Mamba2. A layer's body is opaque, so a probe breaks no fusion."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.graph_breaks import observe_break
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import recurrent_state
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.recurrent import RECURRENT, Rule
from nanprobe.operations.recurrent.requests import requests_of
from nanprobe.tracer.site import Site
from nanprobe.tracer.writer.snapshots import Selection

Operands = Mapping[str, Tensor | None]
_LOST = (
    "The state before the call is left out: the call overwrote it. "
    "From now on, this layer's state is copied before each step."
)


@dataclass(frozen=True)
class _Body:
    """The method that holds a layer's convolution and its update, and what it computes."""

    method: str
    operands: Callable[..., Operands]  # takes the method's arguments
    scalars: dict[str, Any]
    parameters: Callable[[], Operands]
    kernels: dict[str, str]  # vLLM's name for the backend of each phase
    overwrites_input: bool = True
    observe: Callable[..., None] = observe


def watch(plan: Plan) -> None:
    """Add a site for each such layer. Any other layer with a state gets a coarse one."""
    if not recurrent_state.can_be_followed(plan):
        return
    bodies = {(path, layer): _body_of(layer) for path, layer in plan.modules()}
    found = [(path, layer, body) for (path, layer), body in bodies.items() if body]
    if not found:
        return
    states = recurrent_state.States(plan, [layer for _, layer, _ in found])
    for index, (path, _, body) in enumerate(found):
        _watch_layer(plan, states, index, path, body)


def _watch_layer(
    plan: Plan, states: recurrent_state.States, index: int, path: str, body: _Body
) -> None:
    def refine(site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        prefilling = snapshot.scalars.pop("prefilling")
        snapshot = states.tidy(snapshot, len(prefilling))
        if any(each.has_lost_state for each in requests_of(snapshot, snapshot.bad_row_numbers)):
            states.keep(index, snapshot)
        phase = snapshot.scalars["phase"] = _phase(snapshot, prefilling, plan)
        kernel = body.kernels[phase]
        return replace(site, backend=f"{site.backend} {kernel} {phase}"), snapshot

    def weights(snapshot: Snapshot) -> Selection:
        found = Selection({name: x for name, x in body.parameters().items() if x is not None})
        if any(each.has_lost_state for each in requests_of(snapshot, snapshot.bad_row_numbers)):
            found.notes.append(_LOST)
        return found

    site = Site(
        path,
        RECURRENT,
        str(body.scalars["rule"]),
        operands=recurrent_state.OPERANDS,
        scalars=body.scalars,
        step_scalars=lambda batch: {"prefilling": batch.prefilling.tolist()},
        weights=weights,
        refine=refine,
        expects_poison=True,
        group=path,
        page_size=recurrent_state.ONE_PAGE,
    )
    states.sites.append(plan.add(site))

    def probe(_: Any, *args: Any, **kwargs: Any) -> None:
        site.probe(states.around(index, body.operands(*args, **kwargs), body.overwrites_input))

    body.observe(states.layers[index].module, body.method, after=probe)


def _phase(snapshot: Snapshot, prefilling: list[bool], plan: Plan) -> str:
    """Say which kernel ran the first bad row. KDA's prefill kernel takes a step's decodes too."""
    first = requests_of(snapshot, snapshot.held_bad_rows()) or requests_of(
        snapshot, snapshot.operand("output").row_numbers()
    )
    prefills = [
        each
        for each in requests_of(snapshot)
        if prefilling[each.place] and (len(each.rows) > 1 or not each.context)
    ]
    if first[0] in prefills:
        return "prefill"
    if plan.config.speculative_config is not None:
        return "speculative decode"
    return "prefill" if prefills and snapshot.scalars["rule"] == Rule.KDA else "decode"


def _body_of(layer: nn.Module) -> _Body | None:
    """Go by the method that a layer has, since several models have a KDA class of their own."""
    if not hasattr(layer, "get_state_shape"):
        return None
    if hasattr(layer, "conv_ssm_forward"):
        return _mamba2(layer)
    if hasattr(layer, "_forward_core"):
        return _gdn(layer)
    body = getattr(layer, "_forward", None)
    names = inspect.signature(body).parameters.keys() if body else set()
    return _kda(layer) if names == {"mixed_qkv", "g1", "g2", "beta", "core_attn_out"} else None


def _gdn(layer: Any) -> _Body:
    def plain(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> Operands:
        return {"output": core_attn_out, "x": mixed_qkv, "decay": a, "beta": b}

    def with_norm(mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> Operands:
        channels = layer.conv1d.weight.shape[0]
        gate = mixed_qkvz[:, channels:].unflatten(1, core_attn_out.shape[1:])
        b, a = layer.split_ba(ba)
        return {**plain(mixed_qkvz[:, :channels], b, a, core_attn_out), "gate": gate}

    scalars = {"rule": Rule.GDN, "activation": layer.activation, "beta_scale": layer.beta_scale}
    kernels = {"prefill": layer.gdn_prefill_backend, "decode": "triton"}
    kernels["speculative decode"] = layer.gdn_decode_kernel
    parameters = functools.partial(_parameters, layer, "A_log")
    if not layer.enable_fused_gdn_spec_decode:
        return _Body("_forward_core", plain, scalars, parameters, kernels)
    return _Body(
        "_forward_core_fused_norm_packed",
        with_norm,
        scalars | _norm_scalars(layer.norm),
        lambda: {**parameters(), "norm.weight": layer.norm.weight},
        kernels,
    )


def _kda(layer: Any) -> _Body:
    def operands(
        mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> Operands:
        gates = {"decay": g1[0], "beta": beta[0], "gate": g2}
        return {"output": core_attn_out[0], "x": mixed_qkv, **gates}

    scalars = {"rule": Rule.KDA, "activation": "silu", "lower_bound": layer.gate_lower_bound}
    phases = {"prefill": "prefill", "decode": "decode", "speculative decode": "spec_decode"}
    return _Body(
        "_forward",
        operands,
        scalars | _norm_scalars(layer.o_norm),
        lambda: {**_parameters(layer, "A_log"), "norm.weight": layer.o_norm.weight},
        {phase: getattr(layer, f"kda_{name}_backend", "triton") for phase, name in phases.items()},
        overwrites_input=False,
        observe=observe_break,
    )


def _mamba2(layer: Any) -> _Body:
    sizes = [layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size]

    def operands(projected_states: Tensor, output: Tensor) -> Operands:
        _, x, dt = projected_states.split(sizes, 1)
        return {"output": output.unflatten(1, (-1, layer.head_dim)), "x": x, "decay": dt}

    decode = layer.mamba_config.backend.value
    kernels = dict.fromkeys(("decode", "speculative decode"), decode)
    kernels["prefill"] = "flashinfer" if layer.use_flashinfer_prefill else "triton"
    scalars = {"rule": Rule.MAMBA2, "activation": layer.activation}
    scalars["chunk_size"] = layer.model_config.get_mamba_chunk_size()
    return _Body(
        "conv_ssm_forward", operands, scalars, lambda: _parameters(layer, "A", "D"), kernels
    )


def _parameters(layer: Any, *names: str) -> Operands:
    own = {name: getattr(layer, name) for name in ("dt_bias", *names)}
    return {"conv1d.weight": layer.conv1d.weight, "conv1d.bias": layer.conv1d.bias, **own}


def _norm_scalars(norm: Any) -> dict[str, Any]:
    return {"norm_eps": norm.eps, "gate_activation": norm.activation}
