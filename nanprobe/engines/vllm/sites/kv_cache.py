"""One layer's KV cache: its pages, its null block, and the site of the write to it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanprobe.device import gate
from nanprobe.engines.vllm.older import split_cache
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.runner import Paging
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.operations.attention import KV_WRITE
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention, MLAAttention


class LayerCache:
    """One layer's KV cache. In a decode step, the write to it has no probe of its own.

    The attention probe scans the null block for it, and attention reads the slots just written,
    so a bad write shows there and the snapshot tells the two apart.
    """

    def __init__(self, plan: Plan, path: str, layer: Attention | MLAAttention) -> None:
        self._plan, self._runner, self._layer = plan, plan.runner, layer
        # MLA's layers can share a cache only from 0.34.
        self._owner = getattr(layer, "kv_sharing_target_layer_name", None) or layer.layer_name
        self.site = Site(f"{path}.kv_write", KV_WRITE, _writer_name(plan, layer))
        plan.cache_checks.append(self._check_null_block)

    def pages(self) -> Tensor:
        held = self._layer.kv_cache
        cache: Tensor = held[0] if isinstance(held, list) else held  # a list in 0.18
        return in_true_dtype(cache, self._layer.kv_cache_dtype)

    def null_block(self) -> Tensor | None:
        # The groups of layers share their memory, and a hybrid model's hold different dtypes.
        config = self._runner.kv_cache_config
        if getattr(config, "needs_kv_cache_zeroing", False) and len(config.kv_cache_groups) > 1:
            return None
        pages = self.pages()
        return _in_memory_order(pages)[:1] if pages.numel() else None

    def paged_operands(
        self, site: Site, scalars: dict[str, Any], requests: int | None = None
    ) -> dict[str, Tensor | None]:
        """Give the paging operands, and note their layout in `site` and `scalars`.

        The cache is blocks by heads by slots.

        The indices are the runner's own buffers, since each backend holds them differently. If
        the kernel was given a known number of `requests`, their offsets are cut to show it.
        """
        pages, paging = self.pages(), self.paging()
        if paging is None or not _are_paged_as(pages, paging):
            site.unkept = ("kv_cache",)
            return {}
        site.unkept = ()
        ordered = _in_memory_order(pages)
        site.page_size, site.pages_per_block = paging.page_size, paging.pages_per_block
        scalars["slot_axis"] = 2 if ordered is pages else 1
        scalars["pages_per_block"] = paging.pages_per_block
        if split_cache.is_present(pages) and site.refine is None:
            site.refine = split_cache.joiner(pages)
        operands = {"null_block": self.null_block(), "kv_cache": ordered, **paging.indices}
        if requests is not None:
            operands["query_start_loc"] = paging.indices["query_start_loc"][: requests + 1]
        return operands

    def probe_written(self, metadata: Any, inputs: dict[str, Tensor], rows: slice) -> None:
        """Read back the slots of an MLA cache that these rows went to."""
        pages, layer = self.pages(), self._layer
        blocks, page_size = pages.shape[:2]
        # The layers share a step's metadata, so only the first launches these three kernels.
        # A graph must have its own, since its warm-up may have had the same metadata.
        known = {} if gate.is_capturing() else vars(metadata).setdefault("nanprobe_slots", {})
        if (blocks, page_size) not in known:
            slots = metadata.slot_mapping[rows]
            # Padding's slot of -1 would wrap to the last block, which need not be mapped.
            safe = slots.clamp(0, blocks * page_size - 1)
            known[blocks, page_size] = slots, (safe // page_size, safe % page_size)
        slots, places = known[blocks, page_size]
        written = as_integers(pages)[places].view(pages.dtype)
        self.site.scalars = {
            "kv_cache_dtype": layer.kv_cache_dtype,
            "k_scale": layer._k_scale_float,
        }
        extras = {"null_block": self.null_block(), "slot_mapping": slots}
        self.site.probe({"output": written, **inputs, **extras}, rows.start)

    def paging(self) -> Paging | None:
        """Look up the paging anew, since vLLM builds one cache for profiling and then another."""
        return None if self._group is None else self._plan.seams.paging(self._group, self._owner)

    def check_pages(self) -> None:
        """List the KV pages as unwatched if `paged_operands` cannot keep them."""
        if (paging := self.paging()) is None or not _are_paged_as(self.pages(), paging):
            reason = f"the layout of {self._layer.attn_backend.get_name()}'s pages is not known"
            self._plan.skip("the KV cache", reason)

    def _check_null_block(self) -> None:
        block = self.null_block()
        if block is not None and block.dtype in FLOATS:
            self.site.probe({"null_block": block})
        elif self.pages().numel():
            self._plan.skip("the null block", "its memory holds values of several formats")

    @functools.cached_property
    def _group(self) -> int | None:
        groups = enumerate(self._runner.kv_cache_config.kv_cache_groups)
        return next((index for index, group in groups if self._owner in group.layer_names), None)


def in_true_dtype(cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """View a cache as what it holds. A format that mixes several dtypes in a row stays bytes."""
    if not kv_cache_dtype.startswith(("fp8", "nvfp4", "int", "turbo")):
        return cache
    return cache.view(_plain_fp8().get(kv_cache_dtype, torch.uint8))


def _writer_name(plan: Plan, layer: Attention | MLAAttention) -> str:
    """Name the kernel that writes the cache. Some sizes fuse it with the rotary embedding."""
    from vllm.model_executor.layers.attention import MLAAttention

    impl, passes = type(layer.impl).__name__, plan.config.compilation_config.pass_config
    flag, fused = "fuse_rope_kvcache", f"{impl}.do_rope_and_kv_cache_update"
    if isinstance(layer, MLAAttention):
        flag, fused = "fuse_rope_kvcache_cat_mla", "concat_and_cache_mla_rope_fused"
    plain = f"{impl}.do_kv_cache_update"
    return f"{fused} or {plain}" if plan.is_compiled and getattr(passes, flag, False) else plain


def _are_paged_as(pages: Tensor, paging: Paging) -> bool:
    return pages.dim() in (4, 5) and pages.shape[2] == paging.page_size


def _in_memory_order(pages: Tensor) -> Tensor:
    """Order the head and slot axes as in memory, so that a page is scanned as one run."""
    if split_cache.is_present(pages):
        return split_cache.halves(pages)
    return (
        pages.transpose(1, 2) if pages.dim() == 4 and pages.stride(1) < pages.stride(2) else pages
    )


@functools.cache
def _plain_fp8() -> dict[str, torch.dtype]:
    from vllm.platforms import current_platform

    e4m3 = current_platform.fp8_dtype()
    return {"fp8": e4m3, "fp8_e4m3": e4m3, "fp8_e5m2": torch.float8_e5m2}
