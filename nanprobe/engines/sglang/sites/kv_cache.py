"""One layer's KV cache: its pages as a probe needs them, and the site of the write to it.

Slot 0 is where SGLang lets padding write, so it may be bad, and there is no null block to watch.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanprobe.engines.sglang.plan import Plan
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.numerics.strides import span
from nanprobe.operations.attention import KV_WRITE
from nanprobe.operations.common.call import packed_strides
from nanprobe.operations.spec import Keep, Operand
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention

PAGE_STARTS = Operand("page_starts", Role.INDEX, Keep.KEY_STARTS)


class LayerCache:
    def __init__(self, plan: Plan, path: str, layer: RadixAttention) -> None:
        self._plan, self._layer = plan, layer
        self._is_swapped = False  # whether the values lie before the keys in memory
        self.site = Site(f"{path}.kv_write", KV_WRITE, "SGLang's store kernel")

    @functools.cached_property
    def slots(self) -> Tensor | None:
        """Slots by width for MLA, and otherwise slots by 2 by heads by width. None if unknown."""
        runner = self._plan.runner
        pool: Any = runner.token_to_kv_pool
        at = self._layer.layer_id - getattr(pool, "start_layer", 0)
        is_moved = getattr(getattr(runner, "runner_ids", None), "is_translating", False)
        is_moved = is_moved or (self._plan.arguments.get("dcp_size") or 1) > 1
        is_plain = not (is_moved or getattr(pool, "is_quantized_kv_cache", False))
        if is_plain and getattr(pool, "dtype", None) in FLOATS:
            if (kind := type(pool).__name__) == "MLATokenToKVPool":
                latents: Tensor = pool.kv_buffer[at].view(pool.dtype)[:, 0]
                return latents
            if kind == "MHATokenToKVPool":
                keys, values = (x[at].view(pool.dtype) for x in (pool.k_buffer, pool.v_buffer))
                if keys.dim() == 3 and keys.shape == values.shape and keys.is_contiguous():
                    self._is_swapped = values.data_ptr() < keys.data_ptr()
                    return _side_by_side(*sorted((keys, values), key=Tensor.data_ptr))
        self._plan.skip("the KV cache", f"the layout of this {type(pool).__name__} is not known")
        return None

    def scalars(self) -> dict[str, Any]:
        layer = self._layer
        return {
            "kv_cache_dtype": self._plan.arguments.get("kv_cache_dtype"),
            "q_scale": 1.0,
            "k_scale": layer.k_scale_float or 1.0,
            "v_scale": layer.v_scale_float or 1.0,
        }

    def paged_operands(self, site: Site, requests: int) -> dict[str, Tensor]:
        """Give the paging operands, which `tidy` turns into those of every other snapshot."""
        if (pages := self._pages) is None:
            site.unkept = ("kv_cache",)
            return {}
        index = self._plan.index
        site.page_size = index.page_size
        return {
            "kv_cache": pages,
            "block_table": index.table(requests),
            "page_starts": index.page_starts[: requests + 1],
            "seq_lens": index.lengths[:requests],
            "query_start_loc": index.query_starts[: requests + 1],
        }

    def probe_written(self, places: Tensor, inputs: dict[str, Tensor]) -> None:
        """Read back the slots that these rows went to, where no kernel of this step reads them."""
        if (slots := self.slots) is None:
            return
        rows = min(len(places), *map(len, inputs.values()))
        written = as_integers(slots).index_select(0, places[:rows])
        written = (written.flip(1) if self._is_swapped else written).view(slots.dtype).flatten(1)
        scalars = self.scalars()
        has_one_scale = scalars["k_scale"] == scalars["v_scale"]
        self.site.scalars = scalars | {"unmodelled": [] if has_one_scale else ["two scales"]}
        given = {name: tensor[:rows] for name, tensor in inputs.items()}
        self.site.probe({"output": written, **given, "slot_mapping": places[:rows]})

    def tidy(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        """Make a block table of the list of pages, and put each key beside its value."""
        tensors, omitted = dict(snapshot.tensors), list(snapshot.omitted)
        starts, listed = tensors.pop("page_starts", None), tensors.pop("block_table", None)
        if starts and listed and "kv_cache" in tensors:
            bounds, pages = starts.tensor.tolist(), listed.tensor[0]
            rows = [pages[start:stop] for start, stop in itertools.pairwise(bounds)]
            table = torch.full((len(rows), max(1, int(starts.tensor.diff().max()))), -1)
            for row, own in zip(table, rows, strict=True):
                row[: len(own)] = own
            tensors["block_table"] = Saved(table.int(), Role.INDEX)
            tensors["kv_cache"] = self._as_pages(tensors["kv_cache"])
            firsts = tensors["query_start_loc"].tensor.tolist()
            cut = next((at for at, stop in enumerate(bounds[1:]) if stop > len(pages)), None)
            if cut is not None and any(row >= firsts[cut] for row in snapshot.bad_rows):
                omitted.append("some KV pages, whose list needs a larger arena_size")
        elif tensors.pop("kv_cache", None):
            omitted.append("kv_cache")
        return site, replace(snapshot, tensors=tensors, omitted=omitted)

    @functools.cached_property
    def _pages(self) -> Tensor | None:
        """A probe copies a page as its second axis of runs, so keys and values make two."""
        if (slots := self.slots) is None:
            return None
        size = self._plan.index.page_size
        pages: Tensor = slots[: len(slots) // size * size].unflatten(0, (-1, size))
        return pages if slots.dim() == 2 else pages.transpose(1, 2).flatten(2)

    def _as_pages(self, saved: Saved) -> Saved:
        if self.slots is None or self.slots.dim() == 2 or saved.source is None:
            return saved
        size = self._plan.index.page_size
        halves = as_integers(saved.tensor).unflatten(2, (size, *self.slots.shape[2:])).unbind(1)
        pages = torch.cat(halves[::-1] if self._is_swapped else halves, -1).view(saved.tensor.dtype)
        shape = [saved.source.shape[0], *pages.shape[1:]]
        return replace(saved, tensor=pages, source=Source(shape, packed_strides(shape), 0, 0))


def _side_by_side(lower: Tensor, upper: Tensor) -> Tensor:
    """View two like tensors as one, though they may be separate allocations. It owns neither."""
    gap = (upper.data_ptr() - lower.data_ptr()) // lower.itemsize
    shape, strides = [len(lower), 2, *lower.shape[1:]], [lower.stride(0), gap, *lower.stride()[1:]]
    size = span(shape, strides) * lower.itemsize
    memory = torch._C._construct_storage_from_data_pointer(lower.data_ptr(), lower.device, size)
    return lower.new_empty(0).set_(memory, 0, shape, strides)
