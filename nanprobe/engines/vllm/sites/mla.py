"""Finds the MLA layers, and follows each one's forward, within which its kernels are probed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.graph_breaks import observe_break
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import mla_sites, sparse_mla
from nanprobe.engines.vllm.sites.attention import check_output
from nanprobe.engines.vllm.sites.kv_cache import LayerCache
from nanprobe.engines.vllm.sites.mla_probes import Sites, running
from nanprobe.operations.attention import OPAQUE_ATTENTION
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata


def watch(plan: Plan) -> None:
    from vllm.model_executor.layers.attention import MLAAttention

    is_split = plan.config.parallel_config.decode_context_parallel_size > 1
    for path, layer in plan.modules():
        with plan.seam(path):
            if not isinstance(layer, MLAAttention):
                if _calls_mla_backends(layer) and not is_split:
                    _watch_own_layer(plan, path, cast("MLAAttention", layer))
            elif not is_split and not _is_sparse(layer):
                _watch_layer(plan, path, layer)
            elif not is_split and sparse_mla.is_supported(layer):
                sparse_mla.watch_layer(plan, path, layer)
            else:
                _watch_whole(plan, path, layer)


def _calls_mla_backends(layer: nn.Module) -> bool:
    """Whether a layer that is no `MLAAttention` drives the same backends, as Kimi-K3's does."""
    has_decode = hasattr(getattr(layer, "impl", None), "forward_mqa")
    return has_decode and hasattr(layer, "prefill_backend") and hasattr(layer, "_attention")


def _is_sparse(layer: MLAAttention) -> bool:
    return getattr(layer.impl, "is_sparse", False) or layer.attn_backend.is_sparse()


def _watch_whole(plan: Plan, path: str, layer: MLAAttention) -> None:
    """Watch a layer as one site, if its kernels give partial results or read a cache elsewhere."""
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


def _watch_layer(plan: Plan, path: str, layer: MLAAttention) -> None:
    sites = _watch_kernels(plan, path, layer)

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
        # With a prepared query, a fused kernel has consumed these, and they may be stale.
        inputs = {"q": q, "kv_c": k_c_normed, "k_pe": k_pe} if mqa_q_prepared is None else {}
        _begin(plan, sites, attn_metadata, inputs)

    observe(layer, "forward_impl", before=enter, after=_probe_written, always=mla_sites.end_call)


def _watch_own_layer(plan: Plan, path: str, layer: MLAAttention) -> None:
    """Watch a layer that splits the batch itself, and writes the cache in fused kernels."""
    from vllm.forward_context import get_forward_context

    sites = _watch_kernels(plan, path, layer)
    mla_sites.name_fused_write(sites.cache, layer)
    mla_sites.watch_merge(layer._attention.__module__)

    def enter(positions: Tensor, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *_: Any) -> None:
        by_layer: Any = get_forward_context().attn_metadata
        inputs = {"q": q, "kv_c": kv_c_normed, "k_pe": k_pe}
        _begin(plan, sites, by_layer and by_layer[layer.layer_name], inputs)

    # A layer that rotates `k_pe` as it stores it would not agree with the write's reference.
    after = _probe_written if layer.rotary_emb is None else None
    observe_break(layer, "_attention", before=enter, after=after, always=mla_sites.end_call)


def _watch_kernels(plan: Plan, path: str, layer: MLAAttention) -> Sites:
    """Add a layer's sites, and wrap the backends' calls. They probe only after `_begin`."""
    new_tokens, context, merge = mla_sites.watch_prefill(plan, path, layer)
    cache = LayerCache(plan, path, layer)
    decode = mla_sites.watch_decode(plan, path, layer, cache)
    return Sites(new_tokens, context, merge, decode, cache)


def _begin(
    plan: Plan, sites: Sites, metadata: MLACommonMetadata[Any] | None, inputs: dict[str, Tensor]
) -> None:
    if metadata is None:  # profiling: no kernel runs, but the seam is shown to work
        sites.decode.probe({})
    else:
        mla_sites.begin_call(plan, sites, metadata, inputs)


def _probe_written(*_: Any, **__: Any) -> None:
    """Read back a prefill's slots. Unlike a decode, it does not attend to what it stored."""
    if (call := running.call) and call.metadata.num_prefills and call.inputs:
        metadata = call.metadata
        rows = slice(metadata.num_decode_tokens, metadata.num_actual_tokens)
        inputs = {name: call.inputs[name][rows] for name in ("kv_c", "k_pe")}
        call.sites.cache.probe_written(metadata, inputs, rows)
