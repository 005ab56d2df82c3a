"""MLA's sites: prefill over new tokens, each context chunk, the merges, and decode."""

import functools
import importlib
import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanprobe.engines.vllm import mla_operands as operands
from nanprobe.engines.vllm.kv_cache import LayerCache
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site


@dataclass(frozen=True)
class _Sites:
    new_tokens: Site
    context: Site
    merge: Site
    decode: Site
    cache: LayerCache


@dataclass
class _Call:
    """The layer's forward that is under way."""

    sites: _Sites
    metadata: Any
    inputs: dict[str, Tensor]
    chunk_start: int = 0  # of the latest context chunk, among the prefill rows


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def is_supported(plan: Plan, layer: Any) -> bool:
    parallel = plan.config.parallel_config
    is_split = parallel.decode_context_parallel_size > 1 or getattr(layer, "use_shardq", False)
    return not (layer.impl.is_sparse or is_split)


def watch(plan: Plan, path: str, layer: Any) -> None:
    def add(suffix: str, kind: str, backend: str, operation: str, table: Any) -> Site:
        site = Site(f"{path}.{suffix}", f"attention.{kind}", backend, operation, table, group=path)
        return plan.add(site)

    prefill = _prefill_name(layer.prefill_backend)
    sites = _Sites(
        add("prefill", "prefill", prefill, "mla_prefill", operands.NEW_TOKENS),
        add("prefill_context", "prefill", prefill, "mla_prefill", operands.CONTEXT),
        add("merge", "merge", "merge_attn_states", "merge", operands.MERGE),
        add("decode", "decode", layer.attn_backend.get_name(), "mla_decode", operands.DECODE),
        LayerCache(plan, path, layer),
    )
    sites.new_tokens.value_names = sites.context.value_names = operands.PREFILL_VALUES
    sites.decode.writer = sites.cache.site
    sites.decode.value_names = ("max_seq_len",)
    sites.context.expects_poison = sites.decode.expects_poison = True

    def enter(
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        *_: Any,
        mqa_q_prepared: Tensor | None = None,
        **__: Any,
    ) -> None:
        if attn_metadata is None:  # profiling: no kernel runs, but the seam is shown to work
            sites.decode.probe({})
            return
        # With a prepared query, a fused kernel has consumed these, and they may be stale.
        inputs = {"q": q, "kv_c": k_c_normed, "k_pe": k_pe} if mqa_q_prepared is None else {}
        _running.call = _Call(sites, attn_metadata, inputs)
        prefill = attn_metadata.prefill
        if plan.batch and prefill and prefill.chunked_context:
            chunks, first = prefill.chunked_context.chunks, attn_metadata.num_decodes
            plan.batch.context_chunks = functools.partial(_keys_in_chunks, chunks, first)

    def leave(*_: Any, **__: Any) -> None:
        # Unlike a decode, a prefill does not read back the slots that it wrote.
        if (call := _running.call) and call.metadata.num_prefills and call.inputs:
            metadata = call.metadata
            rows = slice(metadata.num_decode_tokens, metadata.num_actual_tokens)
            inputs = {name: call.inputs[name][rows] for name in ("kv_c", "k_pe")}
            sites.cache.probe_written(metadata.slot_mapping[rows], inputs, rows.start)

    _watch_shared(layer.prefill_backend.__class__)
    observe(layer.impl, "forward_mqa", after=_after_decode)
    observe(
        layer,
        "forward_impl",
        before=enter,
        after=leave,
        always=lambda: setattr(_running, "call", None),
    )


@functools.cache
def _watch_shared(backend: type) -> None:
    """The object that runs a prefill is a clone that all layers share, so patch its class."""
    observe(backend, "run_prefill_new_tokens", after=_after_new_tokens)
    observe(backend, "run_prefill_context_chunk", after=_after_context_chunk)
    _watch_merge()


@functools.cache
def _watch_merge() -> None:
    module = importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
    observe(module, "merge_attn_states", after=_after_merge)


def _keys_in_chunks(chunks: list[Any], first: int) -> list[dict[int, int]]:
    """A chunk's `seq_lens` is on the host. `first` is the first prefill's place in the batch."""
    return [
        dict(enumerate(chunk.seq_lens.tolist(), first + chunk.request_slice.start))
        for chunk in chunks
    ]


def _prefill_name(backend: Any) -> str:
    version = getattr(backend, "vllm_flash_attn_version", None)
    return f"{backend.get_name()} (FA{version})" if version else str(backend.get_name())


def _after_new_tokens(
    result: Any, backend: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> None:
    if call := _running.call:
        prefill = call.metadata.prefill
        starts, longest = prefill.query_start_loc, prefill.max_query_len
        tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, "cu_seqlens_k": starts}
        _probe_prefill(call, call.sites.new_tokens, backend, result, tensors, 0, longest, longest)


def _after_context_chunk(
    result: Any, backend: Any, chunk: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> None:
    if call := _running.call:
        start = call.chunk_start = chunk.token_slice.start
        tensors = {"q": q, "k": k, "v": v}
        tensors |= {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        if not chunk.all_rows_active:  # with no keys, an LSE of Inf is right; the merge is next
            result = result[0]
        values = chunk.max_query_len, chunk.max_seq_len, chunk.index
        _probe_prefill(call, call.sites.context, backend, result, tensors, start, *values)


def _probe_prefill(
    call: _Call,
    site: Site,
    backend: Any,
    result: Any,
    tensors: dict[str, Tensor],
    start: int,
    *values: int,
) -> None:
    output, lse = result if isinstance(result, tuple) else (result, None)
    site.backend = _prefill_name(backend)
    site.scalars = {"softmax_scale": backend.scale, "causal": site is call.sites.new_tokens}
    outputs = {"output": output, "lse": _by_token(lse)}
    site.probe(outputs | tensors, call.metadata.num_decode_tokens + start, values)


def _after_merge(
    _: None,
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    *__: Any,
    **___: Any,
) -> None:
    if call := _running.call:
        # Only the merge of a chunk into the running context asks for an LSE.
        start = 0 if output_lse is None else call.chunk_start
        tensors = {
            "output": output,
            "lse": _by_token(output_lse),
            "prefix_output": prefix_output,
            "prefix_lse": _by_token(prefix_lse),
            "suffix_output": suffix_output,
            "suffix_lse": _by_token(suffix_lse),
        }
        call.sites.merge.probe(tensors, call.metadata.num_decode_tokens + start)


def _after_decode(
    result: Any, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
) -> None:
    if not (call := _running.call):
        return
    site, impl, output = call.sites.decode, layer.impl, result[0]
    site.page_size = kv_c_and_k_pe_cache.shape[1]
    site.scalars = {
        "softmax_scale": impl.scale,
        "bmm1_scale": getattr(impl, "bmm1_scale", None),
        "bmm2_scale": getattr(impl, "bmm2_scale", None),
        "q_scale": layer._q_scale_float,
        "k_scale": layer._k_scale_float,
        "kv_cache_dtype": layer.kv_cache_dtype,
        "slot_axis": 1,
        "kv_lora_rank": layer.kv_lora_rank,
        "qk_nope_head_dim": layer.qk_nope_head_dim,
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
    site.probe(tensors, values=(attn_metadata.max_seq_len,))


def _by_token(lse: Tensor | None) -> Tensor | None:
    """vLLM keeps LSEs as heads by tokens, and a probe's rows are tokens."""
    return None if lse is None else lse.T
