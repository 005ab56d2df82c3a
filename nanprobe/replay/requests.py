"""Finds each request's part of a call, and cuts a snapshot down to some of those parts."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.reference.base import UnavailableError, operand, scalar
from nanprobe.replay.rows import gather, holding

_ONE_ROW_EACH = ("sampler", "logits")


@dataclass(frozen=True)
class Part:
    """Rows and keys are numbered as in the call. In a paged cache, keys are positions."""

    place: int  # in the record's batch
    rows: range
    keys: range | None = None  # None at a site that has none
    entry: int = 0  # in the call's index tensors


def parts_of(record: Record, snapshot: Snapshot) -> list[Part]:
    """Of the live requests whose rows were kept."""
    output = operand(snapshot, "output")
    held = range(output.first_row, min(output.first_row + len(output.tensor), snapshot.live_rows))
    ends = list(itertools.accumulate(each.query_len for each in record.batch.requests))

    def place_of(row: int) -> int:
        return bisect.bisect_right(ends, snapshot.row_base + row)

    if spans := _spans(snapshot):
        found = [
            Part(place_of(rows.start), rows, keys, at) for at, (rows, keys) in enumerate(spans)
        ]
        return [
            each
            for each in found
            if each.rows.start in held and each.rows.stop - 1 in held and each.rows
        ]
    if "slots" in snapshot.tensors:
        slots = snapshot.tensors["slots"].tensor
        places = slots.unique_consecutive(return_inverse=True)[1][held.start : held.stop].tolist()
    elif snapshot.operation in _ONE_ROW_EACH or snapshot.live_rows == len(ends):
        places = list(held)
    else:
        places = [*map(place_of, held)]
    runs = itertools.groupby(zip(places, held, strict=True), key=lambda pair: pair[0])
    groups = ((place, [row for _, row in run]) for place, run in runs)
    return [Part(place, range(rows[0], rows[-1] + 1)) for place, rows in groups]


def padding_of(snapshot: Snapshot) -> range:
    output = operand(snapshot, "output")
    return range(max(snapshot.live_rows, output.first_row), output.first_row + len(output.tensor))


def with_bad_row(parts: Sequence[Part], rows: Sequence[int]) -> Part:
    """The first part that has one of these rows."""
    wanted = set(rows)
    if not (found := [part for part in parts if not wanted.isdisjoint(part.rows)]):
        raise UnavailableError("no request that was kept has a bad row")
    return found[0]


def cut(snapshot: Snapshot, parts: Sequence[Part], padding: range) -> Snapshot:
    """The call as it would have been with only these parts. Strides and block ids stay."""
    live = [row for part in parts for row in part.rows]
    wanted = {"rows": torch.tensor([*live, *padding], dtype=torch.int64)}
    if "cu_seqlens_k" in snapshot.tensors:
        wanted["keys"] = torch.cat([_numbers(part.keys) for part in parts])
    tensors = {}
    for name, saved in snapshot.tensors.items():
        if (rows := wanted.get(str(saved.axis))) is None:
            tensors[name] = saved
        elif saved.role != "output" and snapshot.is_overwritten(name):
            continue  # as a copy, it would pass for the input
        elif len(saved.held(rows)) == len(rows):
            tensors[name] = holding(saved, gather(saved.tensor, rows - saved.first_row))
    bad = set(snapshot.bad_rows)
    result = replace(
        snapshot,
        tensors=tensors,
        scalars=dict(snapshot.scalars),
        live_rows=len(live),
        bad_rows=[new for new, old in enumerate(live) if old in bad],
        row_base=0,
    )
    if "cu_seqlens_k" in tensors:
        _index_keys(result, parts)
    elif "block_table" in tensors:
        _index_pages(result, parts, len(padding))
    elif "slots" in tensors:
        slots, given = {*map(str, tensors["slots"].tensor.tolist())}, scalar(result, "parameters")
        result.scalars["parameters"] = {slot: given[slot] for slot in given if slot in slots}
        result.scalars["rows"] = len(wanted["rows"])
    return result


def _spans(snapshot: Snapshot) -> list[tuple[range, range]]:
    """At an attention site, each entry's rows and keys."""

    def between(name: str) -> list[range]:
        return [
            range(*pair) for pair in itertools.pairwise(operand(snapshot, name).tensor.tolist())
        ]

    if "cu_seqlens_k" in snapshot.tensors:
        return list(zip(between("cu_seqlens_q"), between("cu_seqlens_k"), strict=False))
    if "block_table" in snapshot.tensors:
        lengths = map(range, operand(snapshot, "seq_lens").tensor.tolist())
        return list(zip(between("query_start_loc"), lengths, strict=False))
    return []


def _index_keys(snapshot: Snapshot, parts: Sequence[Part]) -> None:
    queries, keys = [len(part.rows) for part in parts], [len(part.keys or ()) for part in parts]
    _set_index(snapshot, "cu_seqlens_q", [0, *itertools.accumulate(queries)])
    _set_index(snapshot, "cu_seqlens_k", [0, *itertools.accumulate(keys)])
    snapshot.scalars.update(max_seqlen_q=max(queries), max_seqlen_k=max(keys))


def _index_pages(snapshot: Snapshot, parts: Sequence[Part], padding: int) -> None:
    size, old = scalar(snapshot, "page_size"), operand(snapshot, "block_table").tensor
    old_lengths, table, used = operand(snapshot, "seq_lens").tensor.tolist(), [], {0}
    for part in parts:
        keys, entries = part.keys or range(0), old[part.entry].tolist()
        blocks = entries[keys.start // size : -(-keys.stop // size)]
        used.update(blocks)
        # What lay past the length stays there: a kernel that reads it may be the fault.
        unused = entries[-(-old_lengths[part.entry] // size) :]
        table.append([*blocks, *unused, *[0] * len(entries)][: len(entries)])
    lengths = [len(part.keys or ()) for part in parts]
    # A graph freezes this at the model's limit, where it stays.
    if snapshot.scalars.get("max_seq_len") == max(old_lengths):
        snapshot.scalars["max_seq_len"] = max(lengths)
    queries = [len(part.rows) for part in parts] + [0] * padding
    _set_index(snapshot, "query_start_loc", [0, *itertools.accumulate(queries)])
    _set_index(snapshot, "seq_lens", lengths + [0] * padding)
    _set_index(snapshot, "block_table", table + [[0] * old.shape[1]] * padding)
    ids, pages = operand(snapshot, "block_ids"), operand(snapshot, "kv_cache")
    kept = torch.isin(ids.tensor, torch.tensor(sorted(used))).nonzero()[:, 0]
    snapshot.tensors["block_ids"] = replace(ids, tensor=ids.tensor[kept])
    snapshot.tensors["kv_cache"] = replace(pages, tensor=gather(pages.tensor, kept))


def _set_index(snapshot: Snapshot, name: str, values: list[int] | list[list[int]]) -> None:
    old: Saved = snapshot.tensors[name]
    snapshot.tensors[name] = holding(old, torch.tensor(values, dtype=old.tensor.dtype))


def _numbers(keys: range | None) -> torch.Tensor:
    keys = keys or range(0)
    if len(keys) > 1 << 26:
        raise UnavailableError("cu_seqlens_k is not plausible")
    return torch.arange(keys.start, keys.stop)
