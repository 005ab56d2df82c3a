"""The changes that what-ifs make. Each gives a new snapshot, or None if it would change nothing."""

from dataclasses import replace

import torch

from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.numerics.strides import span_bytes
from nanprobe.reference.base import operand, scalar
from nanprobe.replay.native.call import packed_strides
from nanprobe.replay.rows import gather

_QUERIES = ("q", "query", "query_nope", "query_rope")


def zero_padding(snapshot: Snapshot) -> Snapshot | None:
    changed = {}
    for name, saved in _activations(snapshot).items():
        rows = saved.row_numbers()
        if saved.axis == "rows" and saved.role != "output" and (rows >= snapshot.live_rows).any():
            kept = (rows - saved.first_row).masked_fill(rows >= snapshot.live_rows, -1)
            changed[name] = replace(saved, tensor=gather(saved.tensor, kept))
    return _with(snapshot, changed)


def zero_unused_slots(snapshot: Snapshot) -> Snapshot | None:
    """Each request's tail, and the null block."""
    if "kv_cache" not in snapshot.tensors:
        return None
    pages, size = snapshot.tensors["kv_cache"], scalar(snapshot, "page_size")
    filled = dict.fromkeys(operand(snapshot, "block_ids").tensor.tolist(), 0)
    table, lengths = (operand(snapshot, name).tensor for name in ("block_table", "seq_lens"))
    for entries, length in zip(table.tolist(), lengths.tolist(), strict=False):
        for block, start in zip(entries, range(0, length, size), strict=False):
            if block in filled:
                filled[block] = max(filled[block], length - start)
    copy = gather(pages.tensor, torch.arange(len(pages.tensor)))
    by_slot = as_integers(copy).movedim(snapshot.scalars.get("slot_axis", 1), 1)
    by_slot[torch.arange(by_slot.shape[1]) >= torch.tensor([*filled.values()])[:, None]] = 0
    return _with(snapshot, {"kv_cache": replace(pages, tensor=copy)})


def low_block_ids(snapshot: Snapshot) -> Snapshot | None:
    """The null block stays where it is."""
    if "kv_cache" not in snapshot.tensors:
        return None
    ids, table = operand(snapshot, "block_ids"), operand(snapshot, "block_table")
    named = torch.cat([ids.tensor, table.tensor.flatten(), ids.tensor.new_zeros(1)]).unique()
    named = named[named >= 0]
    if int(named[-1]) < len(named):
        return None

    def renumbered(saved: Saved) -> Saved:
        old = saved.tensor.long().contiguous()
        new = torch.searchsorted(named, old).where(old >= 0, old)
        return replace(saved, tensor=new.to(saved.tensor.dtype))

    return _with(snapshot, {"block_ids": renumbered(ids), "block_table": renumbered(table)})


def contiguous(snapshot: Snapshot) -> Snapshot | None:
    # An LSE only looks strided, because the snapshot holds its transpose.
    found = {name: each for name, each in _activations(snapshot).items() if "lse" not in name}
    return _with(snapshot, {name: _packed(each) for name, each in found.items() if _has_gaps(each)})


def to_bfloat16(snapshot: Snapshot) -> Snapshot | None:
    """From float16 or FP8: the widest range that the kernels take."""
    if snapshot.operation == "sampler":  # it works in float32, whatever it is given
        return None
    changed, scalars = {}, dict(snapshot.scalars)
    has_fp8_cache = "kv_cache" in snapshot.tensors and _is_fp8(snapshot.tensors["kv_cache"])
    for name, saved in _activations(snapshot).items():
        if saved.tensor.dtype == torch.float16 or _is_fp8(saved):
            changed[name] = _converted(saved, torch.bfloat16)
            if has_fp8_cache and _is_fp8(saved):
                _apply_scale(name, changed[name].tensor, snapshot)
    if has_fp8_cache:
        scalars |= {"kv_cache_dtype": "auto", "bmm1_scale": None, "bmm2_scale": None}
        scalars |= dict.fromkeys(scalars.keys() & {"q_scale", "k_scale", "v_scale"}, 1.0)
    return _with(replace(snapshot, scalars=scalars), changed)


def to_float64(snapshot: Snapshot) -> Snapshot | None:
    """Only the output's dtype: that sets the precision in which the reference is tried."""
    outputs = snapshot.with_role("output").items()
    narrow = {name: each for name, each in outputs if each.tensor.dtype != torch.float64}
    return _with(snapshot, {name: _converted(each, torch.float64) for name, each in narrow.items()})


def _activations(snapshot: Snapshot) -> dict[str, Saved]:
    items = snapshot.tensors.items()
    return {name: each for name, each in items if each.role != "weight" and _is_float(each)}


def _is_float(saved: Saved) -> bool:
    return saved.tensor.dtype in FLOATS


def _is_fp8(saved: Saved) -> bool:
    return _is_float(saved) and saved.tensor.element_size() == 1


def _has_gaps(saved: Saved) -> bool:
    """Pages are packed when they are saved, so their source tells."""
    if saved.axis == "blocks" and saved.source:
        return saved.source.strides != packed_strides(saved.source.shape)
    return not saved.tensor.is_contiguous()


def _packed(saved: Saved) -> Saved:
    tensor = as_integers(saved.tensor).contiguous().view(saved.tensor.dtype)
    source = saved.source and Source(saved.source.shape, packed_strides(saved.source.shape))
    return replace(saved, tensor=tensor, source=source)


def _converted(saved: Saved, dtype: torch.dtype) -> Saved:
    """With the same strides, and the values in its gaps."""
    flat = span_bytes(saved.tensor).view(saved.tensor.dtype).to(dtype)
    return replace(saved, tensor=flat.as_strided(saved.tensor.shape, saved.tensor.stride()))


def _apply_scale(name: str, values: torch.Tensor, snapshot: Snapshot) -> None:
    if name in _QUERIES:
        values *= float(scalar(snapshot, "q_scale"))
    elif name == "kv_cache":
        # In MLA, keys and values are the same bytes.
        parts = values.chunk(2, -1) if "v_scale" in snapshot.scalars else [values]
        for part, scale in zip(parts, ("k_scale", "v_scale"), strict=False):
            part *= float(scalar(snapshot, scale))


def _with(snapshot: Snapshot, changed: dict[str, Saved]) -> Snapshot | None:
    return replace(snapshot, tensors=snapshot.tensors | changed) if changed else None
