"""Swaps the fused kernels of Kimi-K3's own MLA layer for stand-ins."""

import functools
from typing import Any

import torch

from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.inside.sites import enter
from rig.leaves import fused_mla


def install(binder: Binder, config: Any) -> None:
    ops, page = torch.ops._C, "cache_block_size"
    binder.operator(ops.fused_kimi_k3_mla_kv_concat.default, "key_concat", fused_mla.join_keys)
    binder.operator(
        ops.fused_kimi_k3_mla_key_concat_kv_cache_insert.default,
        "cache_write",
        fused_mla.join_keys_and_write,
        ["q", page],
    )
    binder.operator(
        ops.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert.default,
        "cache_write",
        fused_mla.join_queries_and_write,
        [page],
    )
    # This layer looks nothing up by name. These begin its prefill and its decode.
    layer = patchable("vllm.models.kimi_k3.nvidia.mla").MultiHeadLatentAttention
    for name in ("_forward_prefill_fused", "_decode_concat_cache"):
        setattr(layer, name, _entering(getattr(layer, name)))
    if not config.linear_attn_config["kda_layers"]:
        # The model's own state refuses a cache that has no recurrent layer.
        state = patchable("vllm.v1.worker.gpu.model_states.default").DefaultModelState
        model = patchable("vllm.models.kimi_k3.nvidia.model").KimiLinearForCausalLM
        model.get_model_state_cls = lambda self: state


def _entering(method: Any) -> Any:
    @functools.wraps(method)
    def entered(layer: Any, *args: Any, **kwargs: Any) -> Any:
        enter(layer.layer_name)
        return method(layer, *args, **kwargs)

    return entered
