"""Small snapshots of calls that no engine on the rig can be made to record cheaply."""

import dataclasses
import itertools

import torch

from nanprobe import reference
from nanprobe.incident.record import Batch, Request
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from nanprobe.operations.common.call import packed_strides
from tests.helpers import GOLDEN, embedded_record

PREFILL = GOLDEN / "snapshot.safetensors"  # requests of 3 and 20 tokens; row 22 is bad
PAGE = 32


def save(folder, snapshot, record=None, **changes):
    record = dataclasses.replace(record or embedded_record(PREFILL), **changes)
    write_snapshot(path := folder / "case.safetensors", snapshot, record)
    return path


def origin_with(backend):
    return dataclasses.replace(embedded_record(PREFILL).origin, backend=backend)


def edited_prefill(folder, edit, **changes):
    snapshot = read_snapshot(PREFILL)
    return save(folder, edit(snapshot) or snapshot, **changes)


def paged(folder, backend, requests, *, first_block=1, fp8=False, padding=0, **changes):
    """`requests` are query and KV lengths. The last live row is the bad one.

    `changes` are to the record, except `page` and `scalars`.
    """
    torch.manual_seed(0)
    page, settings = changes.pop("page", PAGE), changes.pop("scalars", {})
    is_mla, dtype = backend.endswith("MLA"), torch.float8_e4m3fn if fp8 else torch.bfloat16
    queries, lengths = ([*each] + [0] * padding for each in zip(*requests, strict=True))
    live, ids = sum(queries), itertools.count(first_block)
    table = [[next(ids) if at * page < length else 0 for at in range(8)] for length in lengths]
    kept = sorted({block for row in table for block in row})
    pages = torch.randn(len(kept), page, *((576,) if is_mla else (2, 32))).to(dtype)
    whole = [kept[-1] + 1, *pages.shape[1:]]
    query = torch.randn(live + padding, 4, 576 if is_mla else 16)
    output = torch.zeros(*query.shape[:2], 512 if is_mla else 16, dtype=torch.bfloat16)
    indices = {"block_table": table, "seq_lens": lengths}
    indices["query_start_loc"] = [0, *itertools.accumulate(queries)]
    tensors = {
        "output": Saved(output, "output", "rows"),
        "query" if is_mla else "q": Saved(query.to(dtype), "input", "rows"),
        "kv_cache": Saved(pages, "cache", "blocks", source=Source(whole, packed_strides(whole))),
        "block_ids": Saved(torch.tensor(kept), "index"),
        **{name: Saved(torch.tensor(each).int(), "index") for name, each in indices.items()},
    }
    scalars = {"softmax_scale": 0.1, "page_size": page, "slot_axis": 1, "causal": True}
    scalars |= {"kv_cache_dtype": "fp8" if fp8 else "auto"}
    scalars |= {"q_scale": 0.5, "k_scale": 1.5} if fp8 else {"q_scale": 1.0, "k_scale": 1.0}
    if is_mla:
        scalars |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "max_seq_len": max(lengths)}
    else:
        scalars |= {"head_size": 16, "v_scale": 1.0}
    operation = "mla_decode" if is_mla else "attention"
    snapshot = Snapshot(operation, tensors, scalars | settings, live, [live - 1])
    output[:live] = reference.evaluate(snapshot, torch.arange(live))["output"]
    output[live - 1, 0] = torch.nan

    golden = embedded_record(PREFILL)
    listed = [
        Request(f"user-{place}", "decode", *each, place == len(requests) - 1)
        for place, each in enumerate(requests)
    ]
    origin = dataclasses.replace(golden.origin, kind="attention.decode", backend=backend)
    return save(folder, snapshot, origin=origin, batch=Batch(live, len(output), listed), **changes)


def wrapping(module, name, after):
    """A prelude that runs `after` on `given` and `result`, each time that the kernel returns."""
    return f"""
import importlib, torch
module = importlib.import_module({module!r})
sound = getattr(module, {name!r})
def kernel(**given):
    result = sound(**given)
    {after}
    return result
kernel.__wrapped__ = sound
setattr(module, {name!r}, kernel)
"""


def in_flash_attn(after):
    return wrapping("vllm.vllm_flash_attn", "flash_attn_varlen_func", after)


def in_decode(after):
    return wrapping("flashinfer.decode", "trtllm_batch_decode_with_kv_cache_mla", after)
