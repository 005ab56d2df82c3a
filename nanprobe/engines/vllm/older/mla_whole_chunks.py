"""MLA's context chunks up to 0.27: each covers every prefill request, even one with no keys in it.

Such a request's rows may be left unwritten, and their LSE is infinite, so they are not scanned.
Each run of requests that do have keys is probed as a call of its own, as later releases make it.
If an unwritten row does harm, it shows at the merge that reads it.
"""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.sites.mla_probes import (
    Call,
    after_new_tokens,
    merge_operands,
    probe_prefill,
    running,
)

_LAYER_MODULE = "vllm.model_executor.layers.attention.mla_attention"


def is_present() -> bool:
    metadata = importlib.import_module(_LAYER_MODULE).MLACommonPrefillMetadata
    return not hasattr(metadata, "ContextChunk")


def keys_in_chunks(context: Any, first: int) -> list[dict[int, int]]:
    """Count each request's keys in each chunk. `first` is the first prefill's batch index."""
    chunks = context.seq_lens.tolist()
    return [{at: keys for at, keys in enumerate(chunk, first) if keys} for chunk in chunks]


@functools.cache
def watch_class(backend: type) -> None:
    observe(backend, "run_prefill_new_tokens", after=after_new_tokens)
    observe(backend, "run_prefill_context_chunk", after=after_context_chunk)
    watch_merge()


@functools.cache
def watch_merge() -> None:
    observe(importlib.import_module(_LAYER_MODULE), "merge_attn_states", after=_after_merge)


def after_context_chunk(
    result: Any, backend: Any, chunk_idx: int, q: Tensor, k: Tensor, v: Tensor
) -> None:
    if not (call := running.call):
        return
    prefill, (output, lse) = call.metadata.prefill, result
    context = prefill.chunked_context
    key_starts = np.cumsum([0, *_key_counts(call)[chunk_idx]]).tolist()
    values = prefill.max_query_len, context.max_seq_lens[chunk_idx], chunk_idx
    for first, last, rows in _runs_with_keys(call, chunk_idx):
        keys, bounds = slice(key_starts[first], key_starts[last]), slice(first, last + 1)
        tensors = {
            "q": q[rows],
            "k": k[keys],
            "v": v[keys],
            "cu_seqlens_q": _from_zero(prefill.query_start_loc[bounds], rows.start),
            "cu_seqlens_k": _from_zero(context.cu_seq_lens[chunk_idx, bounds], keys.start),
        }
        part = output[rows], None if lse is None else lse[:, rows]
        probe_prefill(call, call.sites.context, backend, part, tensors, rows.start, *values)


def _after_merge(result: None, *arguments: Any, **keywords: Any) -> None:
    if not (call := running.call):
        return
    tensors, first_row = merge_operands(*arguments, **keywords), call.metadata.num_decode_tokens
    if "lse" not in tensors:  # the last merge
        # 0.20 only copies the rows past this count, whatever their prefixes hold.
        merged = slice(keywords.get("prefill_tokens_with_context"))
        call.sites.merge.probe({name: each[merged] for name, each in tensors.items()}, first_row)
        return
    # Between chunks, a request with no context at all has nothing on either side.
    for _, _, rows in _runs_with_keys(call, 0):
        part = {name: tensor[rows] for name, tensor in tensors.items()}
        call.sites.merge.probe(part, first_row + rows.start)


def _key_counts(call: Call) -> NDArray[np.int32]:
    """Read the number of keys by chunk and request, which vLLM keeps on the host."""
    counts: NDArray[np.int32] = call.metadata.prefill.chunked_context.seq_lens.numpy()
    return counts


def _runs_with_keys(call: Call, chunk: int) -> Iterator[tuple[int, int, slice]]:
    """Yield each run of prefill requests that have keys in a chunk: start, stop and rows."""
    if call.batch is None:  # a dummy step has no live rows
        return
    starts = np.cumsum([0, *call.batch.query_lens[call.metadata.num_decodes :]]).tolist()
    has_keys = _key_counts(call)[chunk] > 0
    edges = np.flatnonzero(np.diff(has_keys, prepend=False, append=False))
    for first, last in edges.reshape(-1, 2).tolist():
        yield first, last, slice(starts[first], starts[last])


def _from_zero(offsets: Tensor, first: int) -> Tensor:
    return offsets - first if first else offsets
