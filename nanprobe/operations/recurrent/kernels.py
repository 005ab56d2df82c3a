"""Calls the kernels that a recurrent layer calls: the convolution, and then the update.

Prefills and decodes have kernels of their own, so a replay runs the bad request with those of its
neighbours that are in the same phase.
"""

import itertools
from functools import partial
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations.common.call import (
    Builds,
    Call,
    Kernel,
    Launch,
    Scalar,
    integer,
    packed_strides,
    real,
)
from nanprobe.operations.recurrent import Rule
from nanprobe.operations.recurrent.requests import Request, requests_of
from nanprobe.operations.spec import Release

_PARAMETERS = ("conv1d.weight", "conv1d.bias", "norm.weight", "dt_bias", "A_log", "A", "D")


def _call(launch: Launch, choices: dict[str, Scalar], snapshot: Snapshot, _: Release) -> Call:
    if str(snapshot.scalar("rule")).lower() != launch.__name__.partition("_")[0]:
        raise UnavailableError("this kernel is for another kind of recurrent layer")
    if snapshot.scalar("activation") not in ("silu", "swish"):
        raise UnavailableError("replay cannot rebuild this convolution's activation")
    requests = _neighbours(snapshot, is_prefill=bool(choices["is_prefill"]))
    start, stop = requests[0].rows.start, requests[-1].rows.stop
    call = Call(launch, {**choices, "start": start, "stop": stop}, computed_rows=range(start, stop))
    call.add_saved(snapshot, "x", "decay", *sorted({"beta", "gate"} & snapshot.tensors.keys()))
    for name in _PARAMETERS:
        if snapshot.optional_weight(name) is not None:
            call.add(name.replace(".", "_"), snapshot.operand(name))
    for name in filter(snapshot.tensors.__contains__, ("output", "new_state_peaks")):
        others = snapshot.tensors[name].tensor.nan_to_num(0, 0, 0)  # as the server had them
        others[start:stop] = 0
        call.add(name, others)
    entries = {slot: each.entry for slot, each in enumerate(requests, 1) if each.context > 0}
    for name in ("state", "conv_state"):  # slot 0 is for padding
        kept = Saved(snapshot.operand(name).tensor[[*entries.values()]], Role.CACHE)
        strides = packed_strides(kept.tensor.shape)
        call.add_scattered(name, kept, [*entries], range(1 + len(requests)), strides)
    starts = [0, *(each.rows.stop - start for each in requests)]
    call.add("starts", torch.tensor(starts, dtype=torch.int32))
    call.add("has_context", torch.tensor([each.context > 0 for each in requests]))
    has_bound = snapshot.scalars.get("lower_bound") is not None
    call.scalars |= {
        "beta_scale": real(snapshot, "beta_scale", 1),
        "lower_bound": real(snapshot, "lower_bound") if has_bound else None,
        "norm_eps": real(snapshot, "norm_eps", 0),
        "gate_is_sigmoid": snapshot.scalars.get("gate_activation") == "sigmoid",
        "chunk_size": integer(snapshot, "chunk_size", 0),
        "has_prefills": any(
            len(each.rows) > 1 or not each.context for each in requests_of(snapshot)
        ),
    }
    if launch is gdn_on_flashinfer:
        call.builds = Builds(vllm_gdn_operands, torch_gdn_operands, "flashinfer", "convolution")
    if choices["is_prefill"]:
        call.notes.append("The convolution runs on Triton's kernel, though the server may fuse it.")
    return call


def _neighbours(snapshot: Snapshot, *, is_prefill: bool) -> list[Request]:
    def can_run(request: Request) -> bool:
        is_decode = len(request.rows) == 1 and request.context > 0
        takes_decodes = not is_prefill or snapshot.scalar("rule") == Rule.KDA
        return not request.has_lost_state and (takes_decodes if is_decode else is_prefill)

    bad = requests_of(snapshot, snapshot.held_bad_rows())[:1]
    for runs, group in itertools.groupby(requests_of(snapshot), can_run):
        if runs and {*bad} <= {*(found := list(group))}:
            return found
    if all(each.has_lost_state for each in bad or requests_of(snapshot)):
        raise UnavailableError("the call overwrote the state that it started from")
    raise UnavailableError(f"this kernel runs only {'prefills' if is_prefill else 'decodes'}")


def recurrent(
    update: Any,
    output: torch.Tensor,
    start: int,
    stop: int,
    new_state_peaks: torch.Tensor | None = None,
    **given: Any,
) -> dict[str, torch.Tensor]:
    """Give `update` the rows from `start` to `stop`, and put its results back among the others."""
    given |= {name: given[name][start:stop] for name in {"x", "decay", "beta", "gate"} & {*given}}
    slots = torch.arange(1, len(given["state"]), dtype=torch.int32, device=output.device)
    output[start:stop] = torch.nan
    update(out=output[start:stop], slots=slots, **given)
    if new_state_peaks is None:
        return {"output": output}
    new_state_peaks[start + given["starts"][1:] - 1] = given["state"][1:].flatten(2).abs().amax(2)
    return {"output": output, "new_state_peaks": new_state_peaks}


def convolve(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    conv1d_weight: torch.Tensor,
    slots: torch.Tensor,
    starts: torch.Tensor,
    has_context: torch.Tensor,
    is_prefill: bool,
    conv1d_bias: torch.Tensor | None = None,
    **_: Any,
) -> Any:
    from vllm.model_executor.layers.mamba.ops import causal_conv1d as module

    taps, states = conv1d_weight.flatten(1), conv_state.mT
    if is_prefill:
        return module.causal_conv1d_fn(x.T, taps, conv1d_bias, states, starts, slots, has_context).T
    return module.causal_conv1d_update(x, states, taps, conv1d_bias, "silu", slots)


def apply_norm(
    out: torch.Tensor,
    norm_eps: float,
    gate_is_sigmoid: bool,
    gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    **_: Any,
) -> None:
    if gate is not None and norm_weight is not None:
        factor = gate.float().sigmoid() * (1 if gate_is_sigmoid else gate)
        out.copy_(
            factor * torch.rms_norm(out.float(), out.shape[2:], norm_weight.float(), norm_eps)
        )


def gdn(**given: Any) -> dict[str, torch.Tensor]:
    return recurrent(gdn_prefill if given["is_prefill"] else gdn_decode, **given)


def gdn_decode(
    out: torch.Tensor, state: torch.Tensor, beta_scale: float, has_prefills: bool, **given: Any
) -> None:
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent, fused_sigmoid_gating

    mixed, keys = convolve(**given), state.shape[3]
    arguments = {
        **{"a": given["decay"], "b": given["beta"]},
        **{name: given[name] for name in ("A_log", "dt_bias")},
        **{"initial_state": state, "ssm_state_indices": given["slots"]},
        **{"scale": keys**-0.5, "use_qk_l2norm_in_kernel": True},
    }
    if beta_scale == 1 and not has_prefills:
        packed = fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode
        packed(mixed, out=out[:, None], **arguments)
    else:
        q, k = mixed[None, :, : -out[0].numel()].unflatten(2, (2, -1, keys)).unbind(2)
        v = mixed[None, :, -out[0].numel() :].unflatten(2, out.shape[1:])
        out[None] = fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update(
            q=q, k=k, v=v, cu_seqlens=given["starts"], beta_scale=beta_scale, **arguments
        )[0]
    apply_norm(out, **given)


def gdn_prefill(out: torch.Tensor, state: torch.Tensor, **given: Any) -> None:
    from vllm.third_party.flash_linear_attention import ops

    out[None], state[1:] = ops.chunk.chunk_gated_delta_rule(
        *(each[None] for each in vllm_gdn_operands(state, as_share=False, **given)),
        **{"initial_state": state[1:], "output_final_state": True, "cu_seqlens": given["starts"]},
    )
    apply_norm(out, **given)


def gdn_on_flashinfer(**given: Any) -> dict[str, torch.Tensor]:
    return recurrent(flashinfer_prefill, **given)


def flashinfer_prefill(build: Any, out: torch.Tensor, state: torch.Tensor, **given: Any) -> None:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    arguments = {"output_final_state": True, "cu_seqlens": given["starts"]}
    arguments |= {"initial_state": state[1:].float(), "output": out, "backend": "flashinfer"}
    state[1:] = chunk_gated_delta_rule(*build(state, **given), **arguments)[1]
    apply_norm(out, **given)


def vllm_gdn_operands(state: torch.Tensor, as_share: bool = True, **given: Any) -> Any:
    """Give q, k, v, the share of the state that stays or else its logarithm, and beta."""
    from vllm.third_party.flash_linear_attention import ops

    mixed, (heads, values, keys) = convolve(**given), state.shape[1:]
    return ops.fused_post_conv_prep(
        *(mixed, given["decay"], given["beta"], given["A_log"], given["dt_bias"]),
        *((mixed.shape[1] - heads * values) // (2 * keys), keys, values),
        output_g_exp=as_share,
        beta_scale=given["beta_scale"],
    )


def torch_gdn_operands(state: torch.Tensor, x: torch.Tensor, **given: Any) -> Any:
    from torch.nn import functional

    taps, (heads, values, keys) = given["conv1d_weight"].flatten(1).float(), state.shape[1:]
    pieces = zip(given["conv_state"][1:], x.split(given["starts"].diff().tolist()), strict=True)
    windows = (torch.cat(each).float().unfold(0, taps.shape[1], 1) for each in pieces)
    mixed = torch.cat([(each * taps).sum(2) for each in windows]) + given.get("conv1d_bias", 0)
    mixed = functional.silu(mixed).to(x.dtype)
    both = mixed[:, : -heads * values].float().view(len(x), 2, -1, keys)
    q, k = (both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()).to(x.dtype).unbind(1)
    v = mixed[:, -heads * values :].reshape(len(x), heads, values)
    step = functional.softplus(given["decay"].float() + given["dt_bias"])
    share = (-given["A_log"].float().exp() * step).exp()
    beta = given["beta"].float().sigmoid() * given["beta_scale"]
    return [each.contiguous() for each in (q, k, v, share, beta)]


def kda(**given: Any) -> dict[str, torch.Tensor]:
    return recurrent(kda_prefill if given["is_prefill"] else kda_decode, **given)


def kda_decode(out: torch.Tensor, state: torch.Tensor, is_cuda: bool, **given: Any) -> None:
    gates = {name: given[name] for name in ("A_log", "dt_bias", "lower_bound")}
    gates |= {"raw_g": given["decay"][None], "raw_beta": given["beta"][None]}
    if is_cuda:
        from vllm import _custom_ops

        taps = given["conv1d_weight"].view(3, out[0].numel(), -1).mT.contiguous()
        _custom_ops.fused_kda_decode(
            *(given["x"], taps, given.get("conv1d_bias"), given["conv_state"].mT),
            **{"state_indices": given["slots"], "state": state, "out": out[None], **gates},
            output_gate=given["gate"],
            norm_weight=given["norm_weight"].float(),
            norm_eps=given["norm_eps"],
        )
    else:
        from vllm.models.kimi_k3.nvidia.ops.third_party import kda as module

        out[None] = module.fused_recurrent_kda_packed_decode(
            convolve(**given), initial_state=state, state_indices=given["slots"], **gates
        )[0]
        apply_norm(out, **given)


def kda_prefill(out: torch.Tensor, state: torch.Tensor, is_cuda: bool, **given: Any) -> None:
    q, k, v = convolve(**given)[None].unflatten(2, (3, *out.shape[1:])).unbind(2)
    operands: Any = [each.contiguous() for each in (q, k, v, given["decay"][None])]
    operands += [given["beta"][None], given["A_log"], given["dt_bias"]]
    arguments: Any = {"lower_bound": given["lower_bound"], "cu_seqlens": given["starts"]}
    arguments["initial_state"] = state[1:].clone()
    if is_cuda:
        import vllm._flashkda_C  # type: ignore[import-not-found]  # noqa: F401
        from vllm.models.kimi_k3.nvidia.kda import _flashkda_prefill

        size = torch.ops._flashkda_C.get_workspace_size(*out.shape[:2], len(state) - 1)
        arguments |= {"final_state": state[1:], "workspace": out.new_empty(size, dtype=torch.uint8)}
        _flashkda_prefill(*operands, **arguments | {"out": out[None]})
    else:
        from vllm.models.kimi_k3.nvidia.ops.third_party import kda as module

        arguments |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        out[None], state[1:] = module.chunk_kda_with_fused_gate(*operands, **arguments)
    apply_norm(out, **given)


def mamba2(**given: Any) -> dict[str, torch.Tensor]:
    return recurrent(mamba2_update, **given)


def mamba2_update(out: torch.Tensor, state: torch.Tensor, chunk_size: int, **given: Any) -> None:
    from vllm.model_executor.layers.mamba.ops import mamba_ssm, ssd_combined
    from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata

    mixed, (_, values, keys) = convolve(**given), state.shape[1:]
    x = mixed[:, : out[0].numel()].unflatten(1, out.shape[1:])
    b, c = mixed[:, out[0].numel() :].unflatten(1, (2, -1, keys)).unbind(1)
    dt, a, d, bias = (given[name] for name in ("decay", "A", "D", "dt_bias"))
    if given["is_prefill"]:
        chunks = compute_varlen_chunk_metadata(given["starts"], chunk_size)
        state[1:] = ssd_combined.mamba_chunk_scan_combined_varlen(
            *(x, dt, a, b, c, chunk_size, given["starts"], *chunks, out),
            **{"D": d, "dt_bias": bias, "dt_softplus": True, "state_dtype": state.dtype},
            initial_states=state[1:] if given["has_context"].any() else None,
        )
    else:
        dt, d, bias = (each[..., None].expand(*each.shape, values) for each in (dt, d, bias))
        mamba_ssm.selective_state_update(
            *(state, x, dt, a[:, None, None].expand(-1, values, keys), b, c, d, bias),
            **{"dt_softplus": True, "state_batch_indices": given["slots"], "out": out},
        )


def _kernel(backend: str, launch: Launch, *packages: str, **choices: Scalar) -> Kernel:
    prepare = partial(_call, launch, {"is_prefill": backend.endswith("prefill"), **choices})
    name, why = backend.upper().replace(" ", "_"), "it calls vLLM's own copies of the kernels"
    return Kernel(name, prepare, f"{backend}$", ("vllm", *packages), why_only_vllm=why)


KERNELS = (
    _kernel("GDN triton decode", gdn),
    _kernel("GDN flashinfer prefill", gdn_on_flashinfer, "flashinfer"),
    _kernel("GDN triton prefill", gdn),
    _kernel("KDA native decode", kda, is_cuda=True),
    _kernel("KDA triton decode", kda, is_cuda=False),
    _kernel("KDA flashkda prefill", kda, is_cuda=True),
    _kernel("KDA triton prefill", kda, is_cuda=False),
    _kernel("Mamba2 triton decode", mamba2),
    _kernel("Mamba2 triton prefill", mamba2),
)
