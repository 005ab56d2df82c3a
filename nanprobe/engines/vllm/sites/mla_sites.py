"""Makes the sites of MLA's kernels, and opens the call in which their probes run."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.device.operands import OperandTable
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm import tactics
from nanprobe.engines.vllm.older import mla_bound_prefill, mla_lse_base, mla_whole_chunks
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import kernel_settings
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
from nanprobe.operations.attention import MERGE, MLA_DECODE, MLA_PREFILL
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.attention.mla_attention import (
        MLACommonMetadata,
        MLACommonPrefillMetadata,
    )

# A context chunk's keys and values come out of the KV cache.
CONTEXT_OPERANDS = OperandTable(MLA_PREFILL.operands_with(k=Role.CACHE, v=Role.CACHE))


def watch_prefill(plan: Plan, path: str, layer: MLAAttention) -> tuple[Site, Site, Site]:
    """Add the sites of the new tokens, the context chunks and the merge, and wrap their calls."""
    from vllm import envs

    is_bound = mla_bound_prefill.is_present(layer)
    backend: Any = mla_bound_prefill.BoundPrefill(layer.impl) if is_bound else layer.prefill_backend
    scalars = {"num_splits": 1} if getattr(envs, "VLLM_BATCH_INVARIANT", False) else {}
    prefill = functools.partial(
        Site,
        operation=MLA_PREFILL,
        backend=prefill_name(backend),
        scalars=scalars | mla_lse_base.scalars(backend),
        value_names=("max_seqlen_q", "max_seqlen_k", "chunk"),
        group=path,
    )
    sites = (
        prefill(f"{path}.prefill"),
        prefill(f"{path}.prefill_context", operands=CONTEXT_OPERANDS, expects_poison=True),
        Site(f"{path}.merge", MERGE, "merge_attn_states", group=path),
    )
    plan.sites += sites
    if is_bound:
        backend.watch()
    elif mla_whole_chunks.is_present():
        mla_whole_chunks.watch_class(backend.__class__)
    else:
        _watch_shared(backend.__class__)
    return sites


def watch_decode(plan: Plan, path: str, layer: MLAAttention, cache: LayerCache) -> Site:
    """Add the sites of the decode and of the cache write, and wrap the decode's call."""
    site = Site(
        f"{path}.decode",
        MLA_DECODE,
        layer.attn_backend.get_name(),
        refine=lambda site, snapshot: (site, tactics.spell_out(snapshot)),
        expects_poison=True,
        group=path,
        writer=cache.site,
    )
    plan.sites += [site, cache.site]
    before = (lambda *_, **__: tactics.start()) if site.backend in kernel_settings.TUNED else None
    observe(layer.impl, "forward_mqa", before=before, after=after_decode)
    return site


@functools.cache
def watch_merge(module: str) -> None:
    """Wrap the merge where a module has imported it."""
    observe(importlib.import_module(module), "merge_attn_states", after=after_merge)


def name_fused_write(cache: LayerCache, layer: MLAAttention) -> None:
    """Name the write of a layer that stores its keys in a kernel of its own."""
    cache.site.backend = f"the fused cache insert of {type(layer).__name__}"


def begin_call(
    plan: Plan, sites: Sites, metadata: MLACommonMetadata[Any], inputs: dict[str, Tensor]
) -> None:
    running.call = Call(sites, metadata, inputs, plan.batch)
    if plan.batch and metadata.prefill and (context := metadata.prefill.chunked_context):
        is_whole = mla_whole_chunks.is_present()
        count: Any = mla_whole_chunks.keys_in_chunks if is_whole else _keys_in_chunks
        plan.batch.context_chunks = functools.partial(count, context, metadata.num_decodes)


def end_call() -> None:
    running.call = None


@functools.cache
def _watch_shared(backend: type) -> None:
    """Wrap the prefill backend's class, since all layers run one shared clone of the object."""
    observe(backend, "run_prefill_new_tokens", after=after_new_tokens)
    observe(backend, "run_prefill_context_chunk", after=after_context_chunk)
    watch_merge("vllm.model_executor.layers.attention.mla_attention")


def _keys_in_chunks(
    context: MLACommonPrefillMetadata.ChunkedContextMetadata, first: int
) -> list[dict[int, int]]:
    """Count each request's keys in each chunk. `first` is the first prefill's batch index."""
    return [
        dict(enumerate(chunk.seq_lens.tolist(), first + chunk.request_slice.start))
        for chunk in context.chunks
    ]
