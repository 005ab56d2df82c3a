"""Sparse MLA in plain torch. A row is a decode over its chosen slots, each a page of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.attention import MLA_DECODE
from nanprobe.operations.common.reference import Reach, Reference, Stages
from nanprobe.operations.sparse import SPARSE_MLA
from nanprobe.operations.sparse.chosen import ROWS, chosen_by

_QUERIES = ("query", "query_nope", "query_rope")


def _sparse_mla(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    assert MLA_DECODE.reference is not None
    parts = [
        MLA_DECODE.reference.evaluate(_as_decode(snapshot, some), torch.arange(len(some)), dtype)
        for some in rows.split(ROWS)
    ]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _as_decode(snapshot: Snapshot, rows: Tensor) -> Snapshot:
    """Make each row a request, whose keys are those of its choices that were kept."""
    places = chosen_by(snapshot, rows).places.sort(dim=1, descending=True).values
    pages = snapshot.operand("kv_cache").tensor
    used = places.clamp(min=0).unique()
    slots = as_integers(pages)[used // pages.shape[1], used % pages.shape[1]].view(pages.dtype)
    indices = {
        "block_ids": used,
        "block_table": places,
        "seq_lens": (places >= 0).sum(1),
        "query_start_loc": torch.arange(len(rows) + 1),
    }
    tensors = {name: Saved(tensor, Role.INDEX) for name, tensor in indices.items()}
    tensors["kv_cache"] = Saved(slots[:, None], Role.CACHE)
    for name in snapshot.tensors.keys() & _QUERIES:
        tensors[name] = Saved(snapshot.tensors[name].take(rows), Role.INPUT)
    scalars = snapshot.scalars | {"page_size": 1, "causal": False}
    return replace(snapshot, operation=MLA_DECODE.name, tensors=tensors, scalars=scalars)


def _rows_with_slots(snapshot: Snapshot, rows: Tensor) -> Reach:
    """Find the computable rows. With slots missing, they use the rest and are not exact."""
    kept, exact = [], []
    for some in rows.split(ROWS):
        chosen = chosen_by(snapshot, some)
        is_whole = ~chosen.is_missing.any(1)
        kept.append(some[is_whole | (chosen.places >= 0).any(1)])
        exact.append(some[is_whole])
    return Reach(torch.cat(kept), torch.cat(exact), "some of the chosen KV slots were not kept")


REFERENCES = {SPARSE_MLA: Reference(_sparse_mla, _rows_with_slots)}
