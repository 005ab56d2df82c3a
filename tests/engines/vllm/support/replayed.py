"""Holds the call that a native replay makes against the one that vLLM made."""

import torch

from tests.device.harness import same_bits
from tests.replay import offline

_CACHES = {"k", "v", "kv_cache", "k_cache"}
_TABLES = ("block_table", "block_tables")
# The kernel's own memory, which it makes if it gets none; and the output's, before the call.
_UNLIKE = {"layer", "multi_ctas_kv_counter_buffer", "out"}
_UNLIKE |= {f"softmax_segm_{name}" for name in ("output", "max", "expsum")}


def assert_same_call(traced, incident, fault):
    """`fault` made the incident, and left a witness. Returns the arguments that vLLM gave."""
    [served] = traced.engine.witnesses()
    result = offline.replay(incident["path"], fault)
    assert result["native"] == "reproduced", result["native_reason"]
    [replayed] = offline.shared().witnesses()

    table = next((served[name] for name in _TABLES if name in served), None)
    for name in served.keys() - _UNLIKE:
        ours, theirs = replayed.get(name), served[name]
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, name
        elif name.endswith("descale") and served["k"].element_size() > 1:
            continue  # vLLM passes these where they do not apply
        elif name in _CACHES and table is not None:
            pages = _live_pages(served, table, theirs)  # the others are not kept
            assert same_bits(ours[pages], theirs[pages]), name
        elif name in _TABLES:  # padding has no keys, and replay gives it no pages
            assert ours.shape == theirs.shape
            assert torch.equal(*(each[_lengths(served) > 0] for each in (ours, theirs)))
        else:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            if name == "output" and "cu_seqlens_q" in served:  # the padding is never written
                ours, theirs = (each[: served["cu_seqlens_q"][-1]] for each in (ours, theirs))
            torch.testing.assert_close(ours.float(), theirs.float(), equal_nan=True, msg=name)
    return served


def _lengths(served):
    [lengths] = [served[x] for x in ("seq_lens", "seqused_k", "cache_seqlens") if x in served]
    return lengths


def _live_pages(served, table, cache):
    size = cache.shape[2 if "kv_cache" in served else 1]
    return table[torch.arange(table.shape[1]) * size < _lengths(served)[:, None]]
