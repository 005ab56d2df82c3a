"""Humming's indexed experts: sort, GEMM, activation, GEMM and sum, with the server's own tuning."""

from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.call import Call, as_json, integer
from nanprobe.operations.moe.kernels import operands
from nanprobe.operations.spec import Release

_NEEDED = {name: name for name in ("w1", "w1_scale", "w2", "w2_scale")}
_OPTIONAL = {
    name: name for name in ("g1_alphas", "g2_alphas", "w1_zp", "w2_zp", "w1_bias", "w2_bias")
}


def prepare(snapshot: Snapshot, _: Release) -> Call:
    if (recorded := snapshot.scalars.get("humming")) is None:
        raise UnavailableError("the weights do not lie in a layout of Humming's that is known")
    if recorded["compute"]["gemm_type"] != "indexed" or snapshot.scalar("expert_parallel"):
        raise UnavailableError("Humming's calls under expert parallelism are not rebuilt")
    call = operands.call_with_input(humming_experts, snapshot)
    call.scalars |= {
        "experts": integer(snapshot, "experts"),
        "use_ue8m0": operands.has_power_of_two_scales(snapshot),
    }
    call.add_saved(snapshot, "topk_ids", "topk_weights")
    call.add("settings", as_json(recorded | {"function": str(snapshot.scalar("activation"))}))
    operands.add_weights(call, snapshot, _NEEDED, _OPTIONAL)
    return call


def humming_experts(
    input: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    settings: torch.Tensor,
    experts: int,
    use_ue8m0: bool,
    **weights: torch.Tensor,
) -> dict[str, torch.Tensor]:
    import json

    from vllm.model_executor.layers.fused_moe import activation as functions
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.model_executor.layers.quantization.utils.humming import activation
    from vllm.utils import humming

    recorded, pairs = json.loads(bytes(settings.tolist())), topk_ids.numel()
    layers = [humming.LayerConfig(**each) for each in recorded["layers"]]
    locks = humming.create_humming_locks(input.device)

    def multiply(which: int, values: torch.Tensor, scales: Any, top_k: int) -> Any:
        layer, tuning = layers[which - 1], recorded["tuning"][which - 1]
        fitting = (each["block_shape"][0] for low, high, each in tuning if low < pairs <= high)
        order = moe_align_block_size(
            topk_ids, next(fitting, 64), experts, ignore_invalid_experts=True
        )
        return humming.humming_forward(
            layer,
            inputs=values,
            input_scale=scales,
            weight=weights[f"w{which}"],
            weight_scale=weights[f"w{which}_scale"].view(
                humming.dtypes.torch_dtype_map[layer.bs_dtype]
            ),
            weight_scale_2=weights.get(f"g{which}_alphas"),
            zero_point=weights.get(f"w{which}_zp"),
            bias=weights.get(f"w{which}_bias"),
            outputs=input.new_full((pairs, layer.shape_n - layer.pad_shape_n), torch.nan),
            sorted_ids=order[0],
            expert_ids=order[1],
            num_tokens_padded=order[2],
            locks=locks,
            top_k=top_k,
            valid_shape_m=pairs,
            compute_config=recorded["compute"],
            tuning_config=tuning,
        )

    values, scales = input, None
    if layers[0].has_input_scale:
        group = layers[0].input_scale_group_size
        values, scales = fp8_utils.per_token_group_quant_fp8(input, group, use_ue8m0=use_ue8m0)
    function = activation.get_humming_activation(
        functions.MoEActivation[recorded["function"].upper()],
        functions.ApplyMoEActivationConfig(**recorded["activation"]),
    )
    gate_up = multiply(1, values, scales, topk_ids.shape[1])
    values, scales, _ = humming.may_process_input(layers[1], gate_up, **function)
    parts = multiply(2, values, scales, 1).view(*topk_ids.shape, -1)
    output = parts.new_full(parts[:, 0].shape, torch.nan)
    return {"output": moe_fused_mul_sum(parts, topk_weights, output, topk_ids)}
