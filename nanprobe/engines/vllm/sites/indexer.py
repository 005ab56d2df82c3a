"""The indexer of DeepSeek-V3.2 and GLM-5. It gives integers, so its NaN shows in no output."""

from __future__ import annotations

import functools
import importlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.graph_breaks import Carried
from nanprobe.engines.vllm.plan import Plan
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.diagnosis import describe_all
from nanprobe.operations.sparse import INDEXER, INDEXER_INPUTS
from nanprobe.tracer.site import Site

_INPUTS = [each.name for each in INDEXER_INPUTS]
# The key is stored in the graph's piece before the break, and is not passed on.
key_and_weights = Carried()


class Indexer:
    """One layer's indexer. In a decode step, the attention's probe scans its inputs for it."""

    def __init__(self, plan: Plan, path: str, layer: Any) -> None:
        indexer = self._indexer = layer.indexer
        if indexer.k_cache.uses_shuffled_layout:
            raise NotImplementedError("the indexer's keys are stored in tiles")
        _watch_keys(layer._sparse_indexer_and_attn.__module__, indexer.n_head)
        norm = f"{path}.indexer.k_norm"
        # It is named as vLLM registers it, which is by its cache.
        site = Site(
            f"{path}.indexer.k_cache",
            INDEXER,
            type(indexer).__name__,
            weights=lambda _: dict(indexer.k_norm.named_parameters(norm)),
        )
        self.site = plan.add(site)

    def inputs(self, query: Tensor) -> dict[str, Tensor]:
        """Give this call's inputs. There are none if it reuses an earlier layer's choices."""
        both = key_and_weights.tensor
        return {} if both is None else {"index_query": query, "index_key_and_weights": both}

    def probe(self, inputs: dict[str, Tensor], rows: int) -> None:
        """Scan the inputs, and read back the keys that these rows stored."""
        from vllm.forward_context import get_forward_context

        cache, width = self._indexer.k_cache, self._indexer.head_dim
        blocks, size, _ = cache.kv_cache.shape
        # A page holds all of its keys, and then all of their scales.
        keys = cache.kv_cache.view(blocks, -1)[:, : size * width].unflatten(1, (size, width))
        by_layer: Any = get_forward_context().slot_mapping
        # Padding's slot of -1 would wrap to the last block, which need not be mapped.
        slots = by_layer[cache.prefix][:rows].clamp(0, blocks * size - 1)
        stored = keys[slots // size, slots % size].view(inputs["index_query"].dtype)
        # Each key is scaled to fill FP8's range, which would pass for a near overflow.
        self.site.probe({"output": stored.to(torch.bfloat16), **inputs})

    def take_own(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        """Split a snapshot that attention shared with the indexer, and keep the part to blame."""
        own = {name: saved for name, saved in snapshot.tensors.items() if name in _INPUTS}
        others = {name: saved for name, saved in snapshot.tensors.items() if name not in own}
        rows = snapshot.bad_row_numbers
        # If the latents are bad too, the fault came into the layer and is not the indexer's.
        if describe_all(snapshot, own, rows) and not describe_all(
            snapshot, others.keys() & {"kv_c", "k_pe"}, rows
        ):
            alone = replace(snapshot, operation=INDEXER.name, tensors=own, scalars={}, omitted=[])
            return self.site, alone
        return site, replace(snapshot, tensors=others)


@functools.cache
def _watch_keys(module: str, heads: int) -> None:
    def note(
        positions: Tensor,
        q_c: Tensor,
        q_rms_norm_w: Tensor,
        q_rms_eps: float,
        kv_c: Tensor,
        kv_rms_norm_w: Tensor,
        kv_rms_eps: float,
        k_pe: Tensor,
        k_rope_cos_sin_cache: Tensor,
        index_k: Tensor | None,
        *_: Any,
        **__: Any,
    ) -> None:
        key_and_weights.tensor = None if index_k is None else _with_weights(index_k, heads)

    observe(importlib.import_module(module), "fused_norm_rope", before=note)


def _with_weights(key: Tensor, heads: int) -> Tensor:
    """Widen the key over the heads' weights, which follow it in each row, so one scan covers both.

    That must be done before the break, whose arguments own no memory outside their own views.
    """
    return key.as_strided((len(key), key.shape[1] + heads), key.stride())
