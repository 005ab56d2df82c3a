"""Swaps the kernels of sparse MLA and its indexer for stand-ins."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from rig.inside import fused_mla_kernels
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.inside.sites import watch_lookup
from rig.leaves import indexer, sparse
from rig.leaves.injection import Call

_BACKENDS = "vllm.v1.attention.backends.mla"
# vLLM counts a prompt of up to 128 tokens or more as a decode, and gives the ordinary prefill those
# from there up to the top-k. The rig's top-k is 128, so this must shrink to leave it any.
_LONGEST_DECODE = 16


def install(binder: Binder) -> None:
    config = get_current_vllm_config().model_config.hf_text_config
    is_kimi, is_sparse = config.model_type == "kimi_linear", hasattr(config, "index_topk")
    if is_kimi or is_sparse:
        _router(binder)
    if is_kimi:
        fused_mla_kernels.install(binder, config)
    if is_sparse:
        install_attention(binder)  # first, since the backends import some of these by name
        _backends(binder)
        _layer(binder)
        _indexer(binder)


def install_attention(binder: Binder) -> None:
    """Swaps the kernels where they are defined. Their other uses keep what they had."""
    decode = patchable("flashinfer.decode")
    hints = ["qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "max_seq_len"]
    hints += ["sparse_mla_top_k", "workspace_buffer", "multi_ctas_kv_counter_buffer"]
    name = "trtllm_batch_decode_with_kv_cache_mla"
    stand_in = binder.function(getattr(decode, name), "decode", sparse.flashinfer, hints)
    _divert(decode, name, stand_in, lambda given: "sparse_mla_top_k" in given)

    real = patchable("vllm.vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func
    hints = ["max_seqlen_q", "max_seqlen_k", "cu_seqlens_q", "cu_seqlens_k", "causal", "fa_version"]
    stand_in = binder.function(real, "decode", sparse.flash_attn, hints)
    _divert(patchable("vllm.vllm_flash_attn"), real.__name__, stand_in, _reads_single_slots)

    flashmla = patchable("vllm.v1.attention.ops.flashmla")
    real = patchable("vllm.third_party.flashmla.flash_mla_interface")
    flashmla.flash_mla_sparse_fwd = binder.function(
        real.flash_mla_sparse_fwd, "decode", sparse.flashmla
    )
    hints = ["block_table", "cache_seqlens", "tile_scheduler_metadata", "is_fp8_kvcache"]
    stand_in = binder.function(real.flash_mla_with_kvcache, "decode", sparse.flashmla_fp8, hints)
    _divert(flashmla, "flash_mla_with_kvcache", stand_in, lambda given: "indices" in given)


def _divert(
    module: Any, name: str, stand_in: Any, is_sparse: Callable[[dict[str, Any]], bool]
) -> None:
    other = getattr(module, name)

    @functools.wraps(other)
    def either(*args: Any, **given: Any) -> Any:
        return (stand_in if is_sparse(given) else other)(*args, **given)

    setattr(module, name, either)


def _reads_single_slots(given: dict[str, Any]) -> bool:
    return given.get("q_v") is not None and given["k"].shape[1] == 1


def _backends(binder: Binder) -> None:
    flash_attn = patchable(f"{_BACKENDS}.flashattn_mla_sparse")
    flash_attn.flash_attn_varlen_func = patchable("vllm.vllm_flash_attn").flash_attn_varlen_func
    flashmla = patchable(f"{_BACKENDS}.flashmla_sparse")
    for name in ("flash_mla_sparse_fwd", "flash_mla_with_kvcache"):
        setattr(flashmla, name, getattr(patchable("vllm.v1.attention.ops.flashmla"), name))
    binder.operator(torch.ops._C_cache_ops.concat_mla_q.default, "query_concat", sparse.join_query)
    flashinfer = patchable(f"{_BACKENDS}.flashinfer_mla_sparse")
    flashinfer._kv_counter_bytes = lambda *_: 0
    flashinfer._get_workspace_buffer = lambda *_: torch.empty(0, dtype=torch.int8)

    # The ranks share no memory here, so they exchange queries by a collective.
    patchable("vllm.v1.attention.ops.shardq").direct_cp_enabled = lambda *_: False

    common = patchable("vllm.model_executor.layers.attention.sparse_mla_attention")
    builder = common.SparseMLACommonMetadataBuilder
    set_threshold = builder._init_reorder_batch_threshold
    builder._init_reorder_batch_threshold = lambda self, _, **options: set_threshold(
        self, _LONGEST_DECODE, **options
    )


def _layer(binder: Binder) -> None:
    layer = patchable("vllm.models.deepseek_v32.attention")
    watch_lookup(layer, "get_attention_context")
    layer.fused_norm_rope = binder.function(
        layer.fused_norm_rope, "cache_write", indexer.norm_and_store, ["has_indexer"]
    )
    layer.fused_q = binder.function(
        layer.fused_q, "indexer", indexer.prepare_queries, ["has_indexer"]
    )


def _indexer(binder: Binder) -> None:
    layer = patchable("vllm.model_executor.layers.sparse_attn_indexer")
    layer.fp8_fp4_mqa_logits = binder.function(
        layer.fp8_fp4_mqa_logits, "index_scores", indexer.score_prefill, ["logits_dtype"]
    )
    layer.fp8_fp4_paged_mqa_logits = binder.function(
        layer.fp8_fp4_paged_mqa_logits,
        "index_scores",
        indexer.score_decode,
        ["logits_dtype", "schedule_metadata", "indices"],
    )
    wrapped = patchable("vllm.model_executor.models.deepseek_v2")
    wrapped.fused_indexer_q_rope_quant = binder.function(
        wrapped.fused_indexer_q_rope_quant, "indexer", indexer.prepare_index_query
    )
    no_schedule = torch.zeros(1, 2, dtype=torch.int32)
    patchable(f"{_BACKENDS}.indexer").get_paged_mqa_logits_metadata = lambda *_, **__: no_schedule

    ops, sizes = patchable("vllm._custom_ops"), ["num_rows", "stride0", "stride1", "topk_tokens"]
    form = ["quant_block_size", "kv_cache_dtype"]
    ops.indexer_k_quant_and_cache = binder.function(
        ops.indexer_k_quant_and_cache, "index_write", indexer.store_keys, form
    )
    ops.cp_gather_indexer_k_quant_cache = binder.function(
        ops.cp_gather_indexer_k_quant_cache, "index_gather", indexer.gather_keys
    )
    ops.top_k_per_row_prefill = binder.function(
        ops.top_k_per_row_prefill, "index_top_k", indexer.choose_for_prefill, sizes
    )
    ops.top_k_per_row_decode = binder.function(
        ops.top_k_per_row_decode, "index_top_k", indexer.choose_for_decode, [*sizes, "next_n"]
    )


def _router(binder: Binder) -> None:
    """These models' routers give float32. Batches of every size take cuBLAS's way to that."""
    gate = patchable("vllm.model_executor.layers.fused_moe.router.gate_linear").GateLinear
    gate.LL_BF16_MAX_TOKENS = 0
    binder.operator(torch.ops.aten.mm.dtype, "router", _wide_product)


def _wide_product(
    call: Call, self: torch.Tensor, mat2: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    return self.to(out_dtype) @ mat2.to(out_dtype)
