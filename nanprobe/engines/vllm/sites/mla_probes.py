"""The probes that follow each of MLA's kernels, and the call that they are part of."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.engines.vllm.sites import kernel_settings
from nanprobe.engines.vllm.sites.kv_cache import LayerCache
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.attention.mla_attention import (
        MLACommonMetadata,
        MLACommonPrefillMetadata,
    )
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend


@dataclass(frozen=True)
class Sites:
    new_tokens: Site
    context: Site
    merge: Site
    decode: Site
    cache: LayerCache


@dataclass
class Call:
    """The layer's forward that is under way."""

    sites: Sites
    metadata: MLACommonMetadata[Any]
    inputs: dict[str, Tensor]
    batch: StepBatch | None
    chunk_start: int = 0  # of the latest context chunk, among the prefill rows


class _Running(threading.local):
    call: Call | None = None


running = _Running()


def prefill_name(backend: MLAPrefillBackend) -> str:
    version = getattr(backend, "vllm_flash_attn_version", None)
    return f"{backend.get_name()} (FA{version})" if version else str(backend.get_name())


def after_new_tokens(
    result: Any, backend: MLAPrefillBackend, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> None:
    if call := running.call:
        prefill = call.metadata.prefill
        assert prefill is not None
        starts, longest = prefill.query_start_loc, prefill.max_query_len
        tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, "cu_seqlens_k": starts}
        probe_prefill(call, call.sites.new_tokens, backend, result, tensors, 0, longest, longest)


def after_context_chunk(
    result: Any,
    backend: MLAPrefillBackend,
    chunk: MLACommonPrefillMetadata.ContextChunk,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    if call := running.call:
        start = call.chunk_start = chunk.token_slice.start
        tensors = {"q": q, "k": k, "v": v}
        tensors |= {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        # With no keys, an LSE of Inf is right; the merge is next. 0.28 and 0.29 have no such rows.
        if not getattr(chunk, "all_rows_active", True):
            result = result[0]
        values = chunk.max_query_len, chunk.max_seq_len, chunk.index
        probe_prefill(call, call.sites.context, backend, result, tensors, start, *values)


def probe_prefill(
    call: Call,
    site: Site,
    backend: MLAPrefillBackend,
    result: Any,
    tensors: dict[str, Tensor],
    start: int,
    *values: int,
) -> None:
    output, lse = result if isinstance(result, tuple) else (result, None)
    site.backend, causal = prefill_name(backend), site is call.sites.new_tokens
    if not causal and getattr(backend, "_context_backend", None) == "cute-dsl":
        site.backend += " (cute-dsl)"
    site.scalars = site.scalars | {"softmax_scale": backend.scale, "causal": causal}
    outputs = {"output": output, "lse": _by_token(lse)}
    first, given = call.metadata.num_decode_tokens + start, call.inputs.get("q")
    if causal and given is not None and given.dtype != tensors["q"].dtype:
        tensors = tensors | {"q_before_cast": given[first : first + len(output)]}
    site.probe(outputs | tensors, first, values)


def after_merge(_: None, *arguments: Any, **keywords: Any) -> None:
    if call := running.call:
        tensors = merge_operands(*arguments, **keywords)
        # Only the merge of a chunk into the running context asks for an LSE.
        start = call.chunk_start if "lse" in tensors else 0
        call.sites.merge.probe(tensors, call.metadata.num_decode_tokens + start)


def merge_operands(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> dict[str, Tensor]:
    tensors = {
        "output": output,
        "lse": _by_token(output_lse),
        "prefix_output": prefix_output,
        "prefix_lse": _by_token(prefix_lse),
        "suffix_output": suffix_output,
        "suffix_lse": _by_token(suffix_lse),
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def after_decode(
    result: Any,
    q: Any,
    kv_c_and_k_pe_cache: Tensor,
    attn_metadata: MLACommonMetadata[Any],
    layer: MLAAttention,
) -> None:
    if not (call := running.call):
        return
    assert attn_metadata.decode is not None
    site, impl, output = call.sites.decode, layer.impl, result[0]
    site.page_size = kv_c_and_k_pe_cache.shape[1]
    if paging := call.sites.cache.paging():
        site.pages_per_block = paging.pages_per_block
    site.scalars = {
        "softmax_scale": impl.scale,
        "bmm1_scale": getattr(impl, "bmm1_scale", None),
        "bmm2_scale": getattr(impl, "bmm2_scale", None),
        "q_scale": layer._q_scale_float,
        "k_scale": layer._k_scale_float,
        "kv_cache_dtype": layer.kv_cache_dtype,
        "slot_axis": 1,
        "pages_per_block": site.pages_per_block,
        "kv_lora_rank": layer.kv_lora_rank,
        "qk_nope_head_dim": layer.qk_nope_head_dim,
        "sliding_window": getattr(impl, "decode_sliding_window", None),
        "causal": bool(getattr(attn_metadata, "causal", True)),
    }
    rows = attn_metadata.num_decode_tokens
    query = {"query_nope": q[0], "query_rope": q[1]} if isinstance(q, tuple) else {"query": q}
    tensors = {
        "output": output,
        **{name: tensor[:rows] for name, tensor in call.inputs.items()},
        **query,
        "null_block": call.sites.cache.null_block(),
        "kv_cache": kv_c_and_k_pe_cache,
        "block_table": attn_metadata.decode.block_table,
        "seq_lens": attn_metadata.decode.seq_lens,
        "query_start_loc": attn_metadata.query_start_loc[: attn_metadata.num_decodes + 1],
    }
    values = kernel_settings.of_mla_decode(site.backend, impl, attn_metadata)
    site.value_names = tuple(values)
    site.probe(tensors, values=tuple(values.values()))


def _by_token(lse: Tensor | None) -> Tensor | None:
    """Transpose an LSE from vLLM's heads by tokens, since a probe's rows are tokens."""
    return None if lse is None else lse.T
