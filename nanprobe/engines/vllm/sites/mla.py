"""MLA's sites: prefill over new tokens, each context chunk, the merges, and decode."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.device.operands import OperandTable
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.older import mla_bound_prefill, mla_lse_base, mla_whole_chunks
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites.attention import check_output
from nanprobe.engines.vllm.sites.kv_cache import LayerCache
from nanprobe.engines.vllm.sites.mla_probes import (
    Call,
    Sites,
    after_context_chunk,
    after_decode,
    after_merge,
    after_new_tokens,
    prefill_name,
    running,
)
from nanprobe.incident import Role
from nanprobe.operations.attention import MERGE, MLA_DECODE, MLA_PREFILL, OPAQUE_ATTENTION
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.attention.mla_attention import (
        MLACommonMetadata,
        MLACommonPrefillMetadata,
    )


# A context chunk's keys and values come out of the KV cache.
CONTEXT_OPERANDS = OperandTable(MLA_PREFILL.operands_with(k=Role.CACHE, v=Role.CACHE))


def watch(plan: Plan) -> None:
    from vllm.model_executor.layers.attention import MLAAttention

    for path, layer in plan.modules():
        if isinstance(layer, MLAAttention):
            with plan.seam(path):
                (_watch_kernels if _is_supported(plan, layer) else _watch_whole)(plan, path, layer)


def _watch_whole(plan: Plan, path: str, layer: MLAAttention) -> None:
    """Watch sparse or context-parallel MLA as one site. Its partial results may be unwritten."""
    backend = layer.attn_backend.get_name()
    site = Site(
        path, OPAQUE_ATTENTION, backend, expects_poison=True, group=path, unkept=("kv_cache",)
    )
    plan.add(site)

    def probe(
        output: Tensor,
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        *_: Any,
        **__: Any,
    ) -> None:
        check_output(plan, site, output)
        site.probe({"output": output, "q": q, "k": k_c_normed, "v": k_pe})

    observe(layer, "forward_impl", after=probe)


def _is_supported(plan: Plan, layer: MLAAttention) -> bool:
    parallel = plan.config.parallel_config
    is_split = parallel.decode_context_parallel_size > 1 or getattr(layer, "use_shardq", False)
    is_sparse = getattr(layer.impl, "is_sparse", False) or layer.attn_backend.is_sparse()
    return not (is_sparse or is_split)


def _watch_kernels(plan: Plan, path: str, layer: MLAAttention) -> None:
    is_bound = mla_bound_prefill.is_present(layer)
    backend: Any = mla_bound_prefill.BoundPrefill(layer.impl) if is_bound else layer.prefill_backend
    has_whole_chunks = mla_whole_chunks.is_present()
    keys_in_chunks = mla_whole_chunks.keys_in_chunks if has_whole_chunks else _keys_in_chunks
    sites = _add_sites(plan, path, layer, backend)

    def enter(
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: MLACommonMetadata[Any] | None,
        *_: Any,
        mqa_q_prepared: Tensor | None = None,
        **__: Any,
    ) -> None:
        if attn_metadata is None:  # profiling: no kernel runs, but the seam is shown to work
            sites.decode.probe({})
            return
        # With a prepared query, a fused kernel has consumed these, and they may be stale.
        inputs = {"q": q, "kv_c": k_c_normed, "k_pe": k_pe} if mqa_q_prepared is None else {}
        running.call = Call(sites, attn_metadata, inputs, plan.batch)
        prefill = attn_metadata.prefill
        if plan.batch and prefill and prefill.chunked_context:
            context, first = prefill.chunked_context, attn_metadata.num_decodes
            plan.batch.context_chunks = functools.partial(keys_in_chunks, context, first)

    def leave(*_: Any, **__: Any) -> None:
        # Unlike a decode, a prefill does not read back the slots that it wrote.
        if (call := running.call) and call.metadata.num_prefills and call.inputs:
            metadata = call.metadata
            rows = slice(metadata.num_decode_tokens, metadata.num_actual_tokens)
            inputs = {name: call.inputs[name][rows] for name in ("kv_c", "k_pe")}
            sites.cache.probe_written(metadata.slot_mapping[rows], inputs, rows.start)

    if is_bound:
        backend.watch()
    else:
        (mla_whole_chunks.watch_class if has_whole_chunks else _watch_shared)(backend.__class__)
    observe(layer.impl, "forward_mqa", after=after_decode)
    observe(
        layer,
        "forward_impl",
        before=enter,
        after=leave,
        always=lambda: setattr(running, "call", None),
    )


def _add_sites(plan: Plan, path: str, layer: MLAAttention, prefill_backend: Any) -> Sites:
    from vllm import envs

    scalars = {"num_splits": 1} if getattr(envs, "VLLM_BATCH_INVARIANT", False) else {}
    prefill = functools.partial(
        Site,
        operation=MLA_PREFILL,
        backend=prefill_name(prefill_backend),
        scalars=scalars | mla_lse_base.scalars(prefill_backend),
        value_names=("max_seqlen_q", "max_seqlen_k", "chunk"),
        group=path,
    )
    cache = LayerCache(plan, path, layer)
    decode = Site(
        f"{path}.decode",
        MLA_DECODE,
        layer.attn_backend.get_name(),
        value_names=("max_seq_len", "max_query_len"),
        expects_poison=True,
        group=path,
        writer=cache.site,
    )
    sites = [
        prefill(f"{path}.prefill"),
        prefill(f"{path}.prefill_context", operands=CONTEXT_OPERANDS, expects_poison=True),
        Site(f"{path}.merge", MERGE, "merge_attn_states", group=path),
        decode,
    ]
    plan.sites += [*sites, cache.site]
    return Sites(sites[0], sites[1], sites[2], decode, cache)


@functools.cache
def _watch_shared(backend: type) -> None:
    """Wrap the prefill backend's class, since all layers run one shared clone of the object."""
    observe(backend, "run_prefill_new_tokens", after=after_new_tokens)
    observe(backend, "run_prefill_context_chunk", after=after_context_chunk)
    _watch_merge()


@functools.cache
def _watch_merge() -> None:
    module = importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
    observe(module, "merge_attn_states", after=after_merge)


def _keys_in_chunks(
    context: MLACommonPrefillMetadata.ChunkedContextMetadata, first: int
) -> list[dict[int, int]]:
    """Count each request's keys in each chunk. `first` is the first prefill's batch index."""
    return [
        dict(enumerate(chunk.seq_lens.tolist(), first + chunk.request_slice.start))
        for chunk in context.chunks
    ]
