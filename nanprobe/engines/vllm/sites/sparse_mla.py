"""Sparse MLA's sites. vLLM sends each step's prefills down one of four routes.

Prompts that the top-k covers whole take MLA's ordinary prefill. Longer ones take the decode's
kernel, either on every rank or shared among the ranks by token, or else a masked prefill.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.graph_breaks import observe_break
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import mla_sites, sharded_queries
from nanprobe.engines.vllm.sites.indexer import Indexer, key_and_weights
from nanprobe.engines.vllm.sites.kv_cache import LayerCache
from nanprobe.engines.vllm.sites.mla_probes import Sites
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.sparse import SPARSE_MLA, SPARSE_MLA_LAYER
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonMetadata

_OWN_BREAK = "_sparse_indexer_and_attn"
# A model's own backend may add sinks, or number its choices in another way.
_BACKENDS = "vllm.v1.attention.backends.mla."


@dataclass
class _Call:
    """The layer's forward that is under way."""

    metadata: SparseMLACommonMetadata
    latents: dict[str, Tensor]
    queries: dict[str, Tensor]  # as the layer got them
    output: Tensor
    unscanned: dict[str, Tensor] = field(default_factory=dict)  # the indexer's inputs
    runs: list[sharded_queries.Run] | None = None


def is_supported(layer: MLAAttention) -> bool:
    """Whether the layer reads its own pages by position. Before 0.35 the metadata differs."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata

    is_recent = hasattr(MLACommonMetadata, "shardq")
    return is_recent and layer.hisparse_cache is None and not layer.sliding_window


def watch_layer(plan: Plan, path: str, layer: MLAAttention) -> None:
    watched = _Layer(plan, path, layer)
    observe(layer.impl, "forward_mqa", after=watched.after_kernel)
    (_follow_break if hasattr(layer, _OWN_BREAK) else _follow_forward)(watched, layer)


def _follow_forward(watched: _Layer, layer: MLAAttention) -> None:
    def enter(
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: SparseMLACommonMetadata | None,
        output: Tensor,
        *_: Any,
        mqa_q_prepared: Tensor | None = None,
        **__: Any,
    ) -> None:
        # With a prepared query, a fused kernel has consumed these, and they may be stale.
        if mqa_q_prepared is None:
            watched.begin(attn_metadata, {"kv_c": k_c_normed, "k_pe": k_pe}, {"q": q}, output)
        else:
            watched.begin(attn_metadata, {}, {}, output)

    observe(layer, "forward_impl", before=enter, after=watched.finish, always=watched.end)


def _follow_break(watched: _Layer, layer: MLAAttention) -> None:
    """Follow DeepSeek-V3.2's and GLM-5's layer, which runs its indexer and then the backend."""
    from vllm.forward_context import get_forward_context

    mla_sites.name_fused_write(watched.cache, layer)
    # With fused sequence parallelism, the indexer's key and its weights have different rows.
    if layer.indexer is not None and not layer.use_sp_shardq:
        watched.watch_indexer()

    def enter(
        positions: Tensor,
        q_c: Tensor,
        q_nope: Tensor,
        q_pe: Tensor,
        index_q_fp8: Tensor,
        index_k: Tensor | None,
        index_weights_out: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        ql_nope: Tensor,
        mqa_q: Tensor,
        output: Tensor,
    ) -> None:
        by_layer: Any = get_forward_context().attn_metadata
        metadata = by_layer[layer.layer_name] if by_layer else None
        queries = {"query_nope": q_nope, "query_rope": q_pe}
        watched.begin(metadata, {"kv_c": kv_c, "k_pe": k_pe}, queries, output, index_q_fp8)

    observe_break(
        layer,
        _OWN_BREAK,
        before=enter,
        after=watched.finish,
        always=watched.end,
        carried=key_and_weights,
    )


class _Layer:
    def __init__(self, plan: Plan, path: str, layer: MLAAttention) -> None:
        self._plan, self._path, self._layer = plan, path, layer
        self._call: _Call | None = None
        self._indexer: Indexer | None = None
        self.cache = LayerCache(plan, path, layer)
        impl: Any = layer.impl
        backend = layer.attn_backend.get_name()
        self._site = Site(
            f"{path}.sparse",
            SPARSE_MLA,
            f"{backend}, prims_ts" if getattr(impl, "use_prims_ts", False) else backend,
            value_names=("is_decode", "later_rows"),
            refine=self._refine,
            expects_poison=True,
            group=path,
            writer=self.cache.site,
        )
        plan.sites += [self._site, self.cache.site]
        self._dense: Sites | None = None
        if layer.prefill_backend is not None:
            self._dense = Sites(*mla_sites.watch_prefill(plan, path, layer), self._site, self.cache)
        self._masked = self._whole("masked") if impl.masked_mha_available else None
        # What another rank computed for this one is bad here too, with no sign of why.
        self._sharded = (
            self._whole("sharded", "other ranks' operands") if layer.use_shardq else None
        )

    def watch_indexer(self) -> None:
        with self._plan.seam(f"{self._path}.indexer"):
            self._indexer = Indexer(self._plan, self._path, self._layer)

    def begin(
        self,
        metadata: SparseMLACommonMetadata | None,
        latents: dict[str, Tensor],
        queries: dict[str, Tensor],
        output: Tensor,
        index_query: Tensor | None = None,
    ) -> None:
        if metadata is None or not metadata.num_actual_tokens:
            self._site.probe({})  # no kernel runs, but the seam is shown to work
            return
        call = self._call = _Call(metadata, latents, queries, output)
        if self._indexer and index_query is not None:
            call.unscanned = self._indexer.inputs(index_query)
        if metadata.shardq is not None:
            call.runs = sharded_queries.runs_of(metadata.shardq, self._plan.batch)
        if self._dense and _route(metadata) == "dense_mha":
            mla_sites.begin_call(self._plan, self._dense, metadata, {})
        # The backend counts a short prompt as a decode, so its own counts would not do.
        if metadata.max_query_len > 1 + self._plan.config.num_speculative_tokens:
            self._probe_stored(call)

    def after_kernel(
        self, result: Any, q: Any, cache: Tensor, attn_metadata: SparseMLACommonMetadata, _: Any
    ) -> None:
        if (call := self._call) is None:
            return
        output, metadata, site = result[0], call.metadata, self._site
        rows, first = len(output), attn_metadata.topk_start
        impl: Any = self._layer.impl
        by_row = {"output": output, "topk_indices": impl.topk_indices_buffer[first : first + rows]}
        by_row |= {"query_nope": q[0], "query_rope": q[1]} if isinstance(q, tuple) else {"query": q}
        self._describe(site, cache)
        if attn_metadata is not metadata:
            self._probe_runs(call, by_row, cache)
            return
        # A probe scans five tensors. The indexer's inputs come before the query and the null block.
        extras = call.unscanned or ({"q": call.queries["q"]} if "q" in call.queries else {})
        inputs = {name: tensor[:rows] for name, tensor in (call.latents | extras).items()}
        null_block = None if call.unscanned else self.cache.null_block()
        is_decode = rows <= metadata.num_decode_tokens
        requests = metadata.num_decodes if is_decode else metadata.num_reqs
        tensors = by_row | inputs | _pages(cache, metadata, slice(requests))
        tensors["query_start_loc"] = metadata.query_start_loc[: requests + 1]
        site.probe({**tensors, "null_block": null_block}, values=(is_decode, 0))

    def finish(self, *_: Any, **__: Any) -> None:
        """Probe the layer's output, if this step's prefill had no finer probe."""
        if (call := self._call) is None:
            return
        metadata = call.metadata
        site = self._masked if _route(metadata) == "masked_mha" else None
        if metadata.shardq is not None and call.runs is None:
            site = self._sharded
        if site:
            self._describe(site, cache := self.cache.pages())
            output = call.output.unflatten(1, (self._layer.num_heads, -1))
            tensors = {"output": output, **call.latents, **call.queries}
            tensors |= _pages(cache, metadata, slice(metadata.num_reqs))
            site.probe(tensors | {"query_start_loc": metadata.query_start_loc})

    def end(self) -> None:
        self._call = None
        mla_sites.end_call()

    def _probe_stored(self, call: _Call) -> None:
        """Read back what a prefill stored, since attention may not choose those slots for long."""
        rows = call.metadata.num_actual_tokens
        if call.latents:
            latents = {name: tensor[:rows] for name, tensor in call.latents.items()}
            self.cache.probe_written(call.metadata, latents, slice(0, rows))
        if self._indexer and call.unscanned:
            inputs, call.unscanned = call.unscanned, {}
            self._indexer.probe(inputs, rows)

    def _probe_runs(self, call: _Call, by_row: dict[str, Tensor], cache: Tensor) -> None:
        for run in call.runs or ():
            tensors = {name: tensor[run.rows] for name, tensor in by_row.items()}
            tensors |= _pages(cache, call.metadata, slice(run.request, run.request + 1))
            is_empty = run.rows.start == run.rows.stop
            self._site.probe({} if is_empty else tensors, run.first, (False, run.later_rows))

    def _describe(self, site: Site, cache: Tensor) -> None:
        layer, impl = self._layer, self._layer.impl
        site.page_size = cache.shape[1]
        if paging := self.cache.paging():
            site.pages_per_block = paging.pages_per_block
        is_known = type(impl).__module__.startswith(_BACKENDS)
        site.scalars = {
            "softmax_scale": impl.scale,
            "bmm1_scale": getattr(impl, "bmm1_scale", None),  # only FlashInfer's has these
            "bmm2_scale": getattr(impl, "bmm2_scale", None),
            "q_scale": layer._q_scale_float,
            "k_scale": layer._k_scale_float,
            "kv_cache_dtype": layer.kv_cache_dtype,
            "slot_axis": 1,
            "kv_lora_rank": layer.kv_lora_rank,
            "qk_nope_head_dim": layer.qk_nope_head_dim,
            "unmodelled": [] if is_known else ["this model's own backend"],
        }

    def _refine(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        snapshot = sharded_queries.as_own_request(snapshot)
        return self._indexer.take_own(site, snapshot) if self._indexer else (site, snapshot)

    def _whole(self, route: str, *unkept: str) -> Site:
        projection = f"{self._path}.kv_b_proj"
        site = Site(
            f"{self._path}.{route}_prefill",
            SPARSE_MLA_LAYER,
            f"{self._layer.attn_backend.get_name()}, {route} prefill",
            weights=lambda _: dict(self._layer.kv_b_proj.named_parameters(projection)),
            expects_poison=True,
            group=self._path,
            unkept=unkept,
            writer=self.cache.site,
        )
        return self._plan.add(site)


def _route(metadata: SparseMLACommonMetadata) -> str | None:
    return str(metadata.prefill.route.value) if metadata.prefill else None


def _pages(cache: Tensor, metadata: SparseMLACommonMetadata, requests: slice) -> dict[str, Tensor]:
    assert metadata.seq_lens is not None
    lengths = metadata.seq_lens[requests]
    return {"kv_cache": cache, "block_table": metadata.block_table[requests], "seq_lens": lengths}
