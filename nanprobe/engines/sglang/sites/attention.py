"""Attention, at the call of its backend. A module's hook would miss a prefill graph's replay.

Every backend gets its operands in one form, so this knows none of them but for its name and the
settings that a replay needs.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from nanprobe.device.operands import OperandTable
from nanprobe.engines.common.classes import is_a
from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.engines.sglang.sites.kv_cache import PAGE_STARTS, LayerCache
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import non_finite
from nanprobe.operations.attention import ATTENTION, MERGE, MLA_DECODE, MLA_PREFILL
from nanprobe.operations.attention.reference import prefill_requests
from nanprobe.operations.spec import Operation, Scan
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

_MERGES = (
    ("sglang.srt.layers.attention.merge_state", "merge_state"),
    # The fork calls the kernel itself.
    ("sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha", "merge_state_v2"),
)
_LOG2_BACKENDS = ("FlashInfer", "TRTLLM")
_CONTEXT_OPERANDS = OperandTable(MLA_PREFILL.operands_with(k=Role.CACHE, v=Role.CACHE))


def watch(plan: Plan, layers: Sequence[tuple[str, nn.Module]]) -> None:
    calls = _Calls(plan)
    for prefix, decoder_layer in layers:
        for path, owner in decoder_layer.named_modules(prefix=prefix):
            own = {name: x for name, x in owner.named_children() if is_a(x, "RadixAttention")}
            if own:
                with plan.seam(path):
                    calls.add(path, owner, own)
            if hasattr(owner, "indexer") and owner.indexer is not None:
                plan.skip(f"{path}.indexer", "a NaN there picks wrong keys, and shows in no output")
    # The backends are made after the pool, and before any graph.
    name = "init_attention_backends"
    name = name if hasattr(plan.runner, name) else "init_attention_backend"
    observe(plan.runner, name, after=calls.follow_backend)


class _Calls:
    """Hands each call of the backend to the sites of its layer. A draft's layers have none."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._by_layer: dict[nn.Module, _Paged | _Expanded] = {}
        self._latest: _Paged | _Expanded | None = None
        self._followed: set[type] = set()

    def add(self, path: str, owner: nn.Module, layers: dict[str, Any]) -> None:
        plan = self._plan
        if layers.keys() == {"attn_mqa", "attn_mha"} and hasattr(owner, "_set_mla_kv_buffer"):
            cache = LayerCache(plan, path, layers["attn_mqa"])
            self._by_layer[layers["attn_mqa"]] = _Absorbed(plan, path, cache, MLA_DECODE)
            self._by_layer[layers["attn_mha"]] = expanded = _Expanded(plan, path, cache)
            observe(owner, "_set_mla_kv_buffer", after=expanded.probe_written)
            plan.add(cache.site)
            return
        for name, layer in layers.items():
            own = f"{path}.{name}"
            if layer.is_cross_attention or layer.attn_type.value != "decoder":
                plan.skip(own, "it is an encoder's attention, or cross-attention")
            elif plan.runner.use_mla_backend:
                plan.skip(own, f"there is no site for the MLA of {type(owner).__name__}")
            else:
                cache = LayerCache(plan, own, layer)
                self._by_layer[layer] = _Ordinary(plan, own, cache, ATTENTION)
                plan.add(cache.site)

    def follow_backend(self, *_: Any, **__: Any) -> None:
        """Wrap its class, since a runner may have several objects of it."""
        if (kind := type(self._plan.runner.attn_backend)) in self._followed:
            return
        self._followed.add(kind)
        observe(kind, "forward", after=self._after_call)
        if hasattr(kind, "prepare_prefill_qkv"):
            self._plan.skip("a prefill's cache write", "this backend does it in its own kernel")
        if any(isinstance(each, _Expanded) for each in self._by_layer.values()):
            is_fork = not hasattr(self._plan.runner, "init_attention_backends")
            module, name = _MERGES[is_fork]
            observe(importlib.import_module(module), name, after=self._after_merge)

    def _after_call(
        self,
        result: Any,
        backend: AttentionBackend,
        q: Tensor | None = None,
        k: Tensor | None = None,
        v: Tensor | None = None,
        layer: RadixAttention | None = None,
        forward_batch: ForwardBatch | None = None,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> None:
        self._latest = sites = self._by_layer.get(layer) if layer is not None else None
        if not sites or q is None or layer is None or forward_batch is None:
            return
        if not forward_batch.forward_mode.is_idle():
            if hasattr(backend, "resolve"):  # it may only choose between two others
                backend = backend.resolve(forward_batch.forward_mode)
            given = {name: each for name, each in options.items() if each is not None}
            output, lse = result[:2] if isinstance(result, tuple) else (result, None)
            q, output = (each.view(len(each), layer.tp_q_head_num, -1) for each in (q, output))
            sites.probe(_Call(backend, layer, forward_batch, q, k, v, given, output, lse))

    def _after_merge(self, _: Any, *args: Tensor) -> None:
        if isinstance(self._latest, _Expanded):
            names = "prefix_output", "prefix_lse", "suffix_output", "suffix_lse", "output", "lse"
            tensors = dict(zip(names, args, strict=True))
            self._latest.merge.probe({name: tensors[name] for name in names[4:] + names[:4]})


class _Call(NamedTuple):
    """One call of a backend. The queries and the output are rows by heads by width."""

    backend: AttentionBackend
    layer: RadixAttention
    batch: ForwardBatch
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    options: dict[str, Any]
    output: Tensor
    lse: Tensor | None

    @property
    def name(self) -> str:
        return type(self.backend).__name__.removesuffix("Backend").removesuffix("Attn")

    def scalars(self, kernels: str) -> dict[str, Any]:
        """`kernels` is the attribute in which a FlashInfer backend names those of this call."""
        layer = self.layer
        lacking = {
            "a position encoding in the kernel": layer.pos_encoding_mode != "NONE",
            "chunked local attention": layer.use_irope,
            "a temperature by position": layer.xai_temperature_len > 0,
            "a tree of draft tokens": (getattr(self.batch.spec_info, "topk", 1) or 1) > 1,
            **{f"the argument {name}": True for name in self.options},
        }
        return {
            "softmax_scale": layer.scaling,
            "causal": True,
            "wrapper_backend": getattr(self.backend, kernels, "auto"),
            "unmodelled": [name for name, is_present in lacking.items() if is_present],
        }


class _Paged:
    """The two sites of a layer whose kernels read the cache."""

    def __init__(self, plan: Plan, path: str, cache: LayerCache, operation: Operation) -> None:
        self._cache = cache
        # The kernel's own queries are scanned, since nothing is kept from before them.
        operands = [
            replace(each, scan=Scan.FINITE) if each.role is Role.INPUT else each
            for each in operation.operands
        ]
        site = functools.partial(
            Site,
            operation=operation,
            backend="",
            operands=OperandTable([*operands, PAGE_STARTS]),
            value_names=("is_ragged",),
            refine=cache.tidy,
            expects_poison=True,
            group=path,
            writer=cache.site,
        )
        self._prefill = plan.add(site(f"{path}.prefill", kind="attention.prefill"))
        self._decode = plan.add(site(f"{path}.decode", kind="attention.decode"))

    def probe(self, call: _Call) -> None:
        raise NotImplementedError

    def _probe(self, call: _Call, tensors: dict[str, Any], scalars: dict[str, Any]) -> None:
        is_decode = call.batch.forward_mode.is_decode()
        site = self._decode if is_decode else self._prefill
        paged = self._cache.paged_operands(site, call.batch.batch_size)
        site.backend = call.name
        site.scalars = scalars | self._cache.scalars() | {"slot_axis": 1, "is_decode": is_decode}
        metadata = getattr(call.backend, "forward_metadata", None)
        is_ragged = getattr(metadata, "use_ragged", False)
        site.probe({"output": call.output, **tensors, **paged}, values=[int(is_ragged)])


class _Absorbed(_Paged):
    """MLA on the latents, as every decode and most prefills run. It reads what it has written."""

    def probe(self, call: _Call) -> None:
        rank, q, k = call.layer.v_head_dim, call.q, call.k
        q_rope, k_rope = (call.options.pop(name, None) for name in ("q_rope", "k_rope"))
        if q_rope is None:
            q, q_rope = q[..., :rank], q[..., rank:]
        tensors = {"query_nope": q, "query_rope": q_rope.view(*q.shape[:2], -1)}
        if k is not None and len(k) == len(q):
            tensors |= {"kv_c": k[:, 0, :rank], "k_pe": k[..., rank:] if k_rope is None else k_rope}
        scalars = call.scalars("") | {"kv_lora_rank": rank}
        if call.layer.k_scale_float not in (None, 1):  # which only some backends apply
            scalars["unmodelled"].append("a scale of the KV cache")
        self._probe(call, tensors, scalars)


class _Ordinary(_Paged):
    def probe(self, call: _Call) -> None:
        layer, mode = call.layer, call.batch.forward_mode
        window = layer.sliding_window_size  # which leaves out the query's own key
        scalars = call.scalars("decode_backend" if mode.is_decode() else "prefill_backend") | {
            "head_size": layer.qk_head_dim,
            "sliding_window": window + 1 if window and window > 0 else None,
            "soft_cap": layer.logit_cap or None,
            "tensor_cores": bool(getattr(call.backend, "decode_use_tensor_cores", False)),
        }
        self._probe(call, {"q": call.q, "k": call.k, "v": call.v}, scalars)
        # A prefill may attend to its new keys as they came, and only then store them.
        if not mode.is_cuda_graph() and call.k is not None and call.v is not None:
            self._cache.probe_written(call.batch.out_cache_loc, {"k": call.k, "v": call.v})


class _Expanded:
    """MLA's prefill on whole keys and values. Any prefix comes with them, or in later chunks."""

    def __init__(self, plan: Plan, path: str, cache: LayerCache) -> None:
        self._plan, self._cache = plan, cache
        site = functools.partial(
            Site,
            operation=MLA_PREFILL,
            backend="",
            value_names=("max_seqlen_q", "max_seqlen_k", "causal", "chunk"),
            group=path,
        )
        self._new_tokens = plan.add(site(f"{path}.prefill_expanded"))
        context = site(
            f"{path}.prefill_context",
            operands=_CONTEXT_OPERANDS,
            refine=_tell_new_keys_apart,
            expects_poison=True,
        )
        self._context = plan.add(context)
        self.merge = plan.add(Site(f"{path}.merge", MERGE, "merge_state", group=path))

    def probe_written(
        self, _: None, latent_cache: Tensor, kv_a: Tensor, k_pe: Tensor, forward_batch: ForwardBatch
    ) -> None:
        self._cache.probe_written(forward_batch.out_cache_loc, {"kv_c": kv_a, "k_pe": k_pe})

    def probe(self, call: _Call) -> None:
        batch: Any = call.batch
        assert call.k is not None
        queries = self._plan.index.query_starts[: batch.batch_size + 1]
        site, keys, lse = self._new_tokens, queries, call.lse
        longest = max(batch.extend_seq_lens_cpu)
        values = [longest, longest, 1, 0]
        if batch.attn_attend_prefix_cache:
            chunk = batch.prefix_chunk_idx
            site, keys = self._context, batch.prefix_chunk_cu_seq_lens[chunk]
            values = [longest, int(batch.prefix_chunk_max_seq_lens[chunk]), 0, chunk]
            # For a request with no keys in this chunk, an LSE of Inf is right. The merge is next.
            has_empty = getattr(batch, "prefix_chunk_has_zero_kv", None)
            lse = None if has_empty is None or has_empty[chunk] else lse
        elif len(call.k) > len(call.q):
            lengths = self._plan.index.lengths[: batch.batch_size]
            site = self._context
            keys = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
            values[1] = longest + max(batch.extend_prefix_lens_cpu)
        scalars = call.scalars("fmha_backend")
        if call.name.startswith(_LOG2_BACKENDS):
            scalars["lse_base"] = 2
        # With an FP8 cache, some backends cast all three operands to that.
        cast_to = getattr(call.backend, "data_type", None) or call.q.dtype
        scalars["has_8_bit_activations"] = cast_to.itemsize == 1
        site.backend, site.scalars = call.name, scalars
        tensors = {"output": call.output, "lse": lse, "q": call.q, "k": call.k, "v": call.v}
        site.probe(tensors | {"cu_seqlens_q": queries, "cu_seqlens_k": keys}, values=values)


def _tell_new_keys_apart(site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
    """A causal call also has this step's keys. If those are bad, it is not the cache's fault."""
    tensors = dict(snapshot.tensors)
    if snapshot.scalars["causal"] and tensors.keys() >= {"k", "v", "cu_seqlens_q", "cu_seqlens_k"}:
        for rows, stop, keys in prefill_requests(snapshot, snapshot.bad_row_numbers):
            own_keys = keys.stop - (stop - rows)
            for name in "kv":
                saved = tensors[name]
                if non_finite(saved.take(saved.held(own_keys))).any():
                    tensors[name] = replace(saved, role=Role.INPUT)
    return site, replace(snapshot, tensors=tensors)
