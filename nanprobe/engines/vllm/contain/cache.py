"""Scans and zeroes a worker's KV blocks, in every layer. Neither happens in a healthy step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from nanprobe.engines.vllm.contain.messages import Findings
from nanprobe.engines.vllm.sites.kv_cache import in_true_dtype
from nanprobe.numerics.formats import FLOATS, as_integers, non_finite

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_PIECE_BYTES = 16 << 20  # scanned at once. vLLM leaves little memory for the copy


class _Layer(NamedTuple):
    group: int
    memory: Tensor  # its axis 0 counts the scheduler's blocks
    values: Sequence[Tensor]  # the same memory, in the dtypes that it holds


def _layers(runner: GPUModelRunner) -> Iterator[_Layer]:
    from vllm.v1.worker.utils import layer_spec_for_tensor

    config = runner.kv_cache_config
    for placed in config.kv_cache_tensors:
        group, _ = layer_spec_for_tensor(config, placed)
        for name in placed.layers:
            pages = runner.kv_caches_by_layer[name]
            module: Any = runner.compilation_config.static_forward_context[name]
            # A kernel may read each block as several pages.
            split = placed.block_stride // (pages.stride(0) * pages.element_size())
            memory = pages.unflatten(0, (-1, split))
            if isinstance(module.kv_cache, tuple):  # a recurrent layer's states
                yield _Layer(group, memory, module.kv_cache)
            else:
                cache_dtype = getattr(module, "kv_cache_dtype", "auto")  # an indexer has none
                yield _Layer(group, memory, [in_true_dtype(memory, cache_dtype)])


@torch.inference_mode()
def zero(runner: GPUModelRunner, blocks: Collection[int]) -> None:
    """Queue it on the compute stream. vLLM's own zeroer would pass over recurrent state."""
    ids = _on_device(runner, sorted(blocks))
    for layer in _layers(runner):
        as_integers(layer.memory).index_fill_(0, ids, 0)


@torch.inference_mode()
def scan(runner: GPUModelRunner, by_group: Sequence[Sequence[int]]) -> Findings:
    """Look for NaN and Inf in full blocks, which are listed for each group of layers."""
    findings = Findings()
    ids = [_on_device(runner, blocks) for blocks in by_group]
    flags = [torch.zeros_like(each, dtype=torch.bool) for each in ids]
    for group, _, values in _layers(runner):
        for tensor in values:
            if tensor.dtype not in FLOATS:  # a format that packs several into a row
                findings.unreadable.update(by_group[group])
                continue
            count = max(1, _PIECE_BYTES // tensor[0].nbytes)
            for start in range(0, len(ids[group]), count):
                piece = as_integers(tensor)[ids[group][start : start + count]].view(tensor.dtype)
                flags[group][start : start + count] |= non_finite(piece).flatten(1).any(1)
    for blocks, bad in zip(ids, flags, strict=True):
        findings.bad.update(blocks[bad].tolist())
    return findings


def _on_device(runner: GPUModelRunner, blocks: Sequence[int]) -> Tensor:
    from vllm.utils.torch_utils import async_tensor_h2d

    return async_tensor_h2d(list(blocks), runner.device, torch.int64)
