"""Replays an MoE on TRT-LLM's NVFP4 kernel, and cuts its snapshot down to the experts in use.

The weights and folded scales go to FlashInfer as they lay in memory. The installed vLLM's loading
code never sees them, so its conventions do not matter.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.common.call import Call, Kernel, integer, packed_strides, real
from nanprobe.operations.common.replay import Replay
from nanprobe.operations.moe import MOE, routing
from nanprobe.operations.spec import Release

# FlashInfer's parameter for each of vLLM's operands.
_NEEDED = {
    "w1": "gemm1_weights",
    "w1_scale": "gemm1_weights_scale",
    "w2": "gemm2_weights",
    "w2_scale": "gemm2_weights_scale",
    "g1_scale_c": "output1_scale_scalar",
    "g1_alphas": "output1_scale_gate_scalar",
    "g2_alphas": "output2_scale_scalar",
    "a1_gscale": "input_scale",
}
_OPTIONAL = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
# The values of FlashInfer's enums, by vLLM's names.
_ROUTING = {"Renormalize": 1, "DeepSeekV3": 2, "RenormalizeNaive": 4, "SigmoidRenorm": 6}
_ROUTING |= {"MiniMax2": 7, "Sigmoid": 8}
_ACTIVATIONS = {"silu": 3, "swigluoai_uninterleave": 3, "gelu": 4, "gelu_tanh": 4}
_ACTIVATIONS |= {"relu2_no_mul": 6, "swiglustep": 7, "situ": 10}
# The last releases known to convert an operand after the point at which it is saved.
_LAST_WITH_FLOAT32_LOGITS = (0, 20)
_LAST_WITH_PACKED_ROUTING = (0, 27)
_CHOSEN = 16.0  # a router logit that no random one competes with


def trtllm_nvfp4_call(snapshot: Snapshot, release: Release) -> Call:
    if snapshot.scalar("layout") != "nvfp4.trtllm":
        raise UnavailableError("the weights do not lie in TRT-LLM's NVFP4 layout")
    if snapshot.scalar("activation_scale") != "static" or snapshot.scalars.get("weights_on_input"):
        raise UnavailableError("vLLM scaled each row of the input in a way that is not rebuilt")
    places = routing.local_places(snapshot)
    offsets = {expert - place for expert, place in places.items()}
    if len(offsets) != 1:
        raise UnavailableError("this rank's experts are not one run")
    call = Call(
        trtllm_nvfp4,
        {
            "num_experts": integer(snapshot, "experts"),
            "local_num_experts": len(places),
            "local_expert_offset": int(offsets.pop()),
            "top_k": integer(snapshot, "top_k"),
            "intermediate_size": integer(snapshot, "intermediate_size"),
            "activation_type": _code(_ACTIVATIONS, snapshot, "activation"),
        },
        only_bad_rows=True,
    )
    call.add_saved(snapshot, "input")
    if snapshot.is_overwritten("input"):
        raise UnavailableError("the op overwrote its input")
    _add_routing(call, snapshot, release)
    _add_weights(call, snapshot, places)
    if snapshot.scalars.get("combines_ranks"):
        call.notes.append("Other ranks' rows and experts were part of the recorded call.")
    return call


def _add_routing(call: Call, snapshot: Snapshot, release: Release) -> None:
    if "topk_ids" in snapshot.tensors:
        call.scalars |= {"n_group": 0, "topk_group": 0, "routed_scaling_factor": None}
        call.scalars["routing_method_type"] = 1  # not used
        ids = snapshot.tensors["topk_ids"].tensor.int()
        weights = snapshot.operand("topk_weights")
        if release <= _LAST_WITH_PACKED_ROUTING:
            call.add("topk_ids", ids << 16 | as_integers(weights.tensor.bfloat16()))
        else:
            call.add("topk_ids", ids)
            call.add("topk_weights", weights)
        return
    if "Modular" in str(snapshot.scalars.get("kernel")):
        raise UnavailableError("the routing that the kernel was given was not kept")
    method = _code(_ROUTING, snapshot, "routing_method")
    is_grouped = method == _ROUTING["DeepSeekV3"]
    call.scalars |= {
        "n_group": integer(snapshot, "groups") * is_grouped,
        "topk_group": integer(snapshot, "top_groups") * is_grouped,
        "routed_scaling_factor": real(snapshot, "routed_scaling_factor"),
        "routing_method_type": method,
    }
    logits = snapshot.operand("router_logits")
    is_widened = is_grouped and release <= _LAST_WITH_FLOAT32_LOGITS
    call.add("routing_logits", logits.tensor.float() if is_widened else logits)
    if snapshot.scalar("has_bias"):
        bias = snapshot.operand(routing.BIAS).tensor
        is_rounded = snapshot.scalars.get("bias_dtype") == "bfloat16"
        call.add("routing_bias", bias.bfloat16() if is_rounded else bias)


def _add_weights(call: Call, snapshot: Snapshot, places: dict[int, int]) -> None:
    names = snapshot.scalar("arguments")
    wanted = _NEEDED | {name: name for name in _OPTIONAL if name in names}
    for field, parameter in wanted.items():
        if field not in names:
            raise UnavailableError(f"the snapshot does not say which tensor is {field}")
        if (whole := snapshot.tensors.get(f"experts.{names[field]}")) is not None:
            call.add(parameter, whole)
            continue
        keys = {place: f"experts.{expert}.{names[field]}" for expert, place in places.items()}
        kept = {at: snapshot.tensors[key] for at, key in keys.items() if key in snapshot.tensors}
        if not kept:
            raise UnavailableError(f"the snapshot holds no expert's {names[field]}")
        dtype = next(iter(kept.values())).tensor.dtype
        stack = torch.stack([as_integers(each.tensor) for each in kept.values()]).view(dtype)
        strides = packed_strides(stack.shape)
        call.add_scattered(parameter, Saved(stack, Role.WEIGHT), [*kept], keys, strides)
        if field == "w1" and len(kept) < len(places):
            call.notes.append(f"Zeros stand for {len(places) - len(kept):,} experts not kept.")


def _code(table: dict[str, int], snapshot: Snapshot, name: str) -> int:
    if (value := str(snapshot.scalar(name))) not in table:
        raise UnavailableError(f"FlashInfer's code for the {name} {value} is not known")
    return table[value]


def trtllm_nvfp4(
    input: torch.Tensor,
    input_scale: torch.Tensor,
    gemm1_weights_scale: torch.Tensor,
    gemm2_weights_scale: torch.Tensor,
    **arguments: Any,
) -> dict[str, torch.Tensor]:
    from flashinfer import fused_moe
    from vllm._custom_ops import scaled_fp4_quant

    values, scales = scaled_fp4_quant(input, input_scale, is_sf_swizzled_layout=False)
    if "topk_weights" in arguments:
        arguments["topk_ids"] = arguments["topk_ids"], arguments.pop("topk_weights")
    kernel = fused_moe.trtllm_fp4_block_scale_moe
    if "topk_ids" in arguments:
        kernel = fused_moe.trtllm_fp4_block_scale_routed_moe
    unset = dict.fromkeys(["routing_bias", "gemm1_bias", "gemm2_bias"])
    unset |= dict.fromkeys(["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"])
    result = kernel(
        hidden_states=values,
        hidden_states_scale=scales.view(torch.float8_e4m3fn).reshape(len(values), -1),
        gemm1_weights_scale=gemm1_weights_scale.view(torch.float8_e4m3fn),
        gemm2_weights_scale=gemm2_weights_scale.view(torch.float8_e4m3fn),
        output=torch.full_like(input, torch.nan, dtype=torch.bfloat16).contiguous(),
        **(unset | arguments),
    )
    return {"output": result[0]}


def _without_unused_experts(snapshot: Snapshot) -> Snapshot | None:
    if not _kept_experts(snapshot):
        return None
    used = {None, *itertools.chain(*routing.experts_of_bad_rows(snapshot).values())}
    kept = {name: saved for name, saved in snapshot.tensors.items() if _expert_of(name) in used}
    return replace(snapshot, tensors=kept)


def _route_to_kept_experts(snapshot: Snapshot) -> Snapshot:
    """Make random routing valid, and steer it to the experts whose weights the snapshot has."""
    if "topk_weights" in snapshot.tensors:
        snapshot.tensors["topk_weights"].tensor.sigmoid_()
    if "router_logits" in snapshot.tensors and (kept := _kept_experts(snapshot)):
        logits = snapshot.tensors["router_logits"].tensor
        logits -= _CHOSEN
        logits[:, sorted(kept)] += 2 * _CHOSEN
    return snapshot


def _kept_experts(snapshot: Snapshot) -> set[int]:
    return {number for number in map(_expert_of, snapshot.tensors) if number is not None}


def _expert_of(name: str) -> int | None:
    """The `N` of a tensor named `experts.N.NAME`."""
    parts = name.split(".")
    return int(parts[1]) if parts[0] == "experts" and parts[2:] and parts[1].isdecimal() else None


_TRTLLM = Kernel(
    "FLASHINFER_TRTLLM",
    trtllm_nvfp4_call,
    recorded_as=".*NVFP4 FLASHINFER_TRTLLM$",
    packages=("vllm", "flashinfer"),
)
REPLAYS = {MOE: Replay([_TRTLLM], prune=_without_unused_experts, randomize=_route_to_kept_experts)}
