"""The KV cache of ordinary attention in 0.18 and 0.20, where keys and values lie apart.

The probe copies each block's two halves as they lie. The writer then joins them into the rows of
a key and its value that the format has.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.tracer.site import Site


def is_present(cache: Tensor) -> bool:
    return cache.dim() == 5


def halves(cache: Tensor) -> Tensor:
    """View the cache as blocks by 2 by each half's memory. FlashAttention has the 2 first."""
    blocks = _by_block(cache)
    return blocks.as_strided((len(blocks), 2, blocks[0, 0].numel()), (*blocks.stride()[:2], 1))


def joiner(cache: Tensor) -> Callable[[Site, Snapshot], tuple[Site, Snapshot]]:
    shape, strides = cache.shape[2:], cache.stride()[2:]  # of one half: slots, heads, width

    def join(site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        tensors = dict(snapshot.tensors)
        for name in tensors.keys() & {"kv_cache", "null_block"}:
            kept = tensors[name].tensor
            both = as_integers(kept).as_strided(
                (len(kept), 2, *shape), (*kept.stride()[:2], *strides)
            )
            joined = torch.cat(both.unbind(1), dim=-1).view(kept.dtype)
            tensors[name] = replace(tensors[name], tensor=joined)
        return site, replace(snapshot, tensors=tensors)

    return join


def _by_block(cache: Tensor) -> Tensor:
    return cache if cache.shape[1] == 2 else cache.transpose(0, 1)
