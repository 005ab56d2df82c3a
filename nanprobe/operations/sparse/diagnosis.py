"""Looks for sparse attention's fault in the slots that the bad rows chose, and in no others."""

import torch
from torch import Tensor

from nanprobe.incident import Cause
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.operations.attention import KV_WRITE, MLA_DECODE
from nanprobe.operations.attention.reference import bad_cache_rows
from nanprobe.operations.common.diagnosis import Diagnosis, Finding
from nanprobe.operations.sparse import INDEXER, SPARSE_MLA, SPARSE_MLA_LAYER
from nanprobe.operations.sparse.chosen import ROWS, Chosen, chosen_by
from nanprobe.text import numbered

_PAGES = 256  # examined at a time
_BLOCKS_LISTED = 4
_WRONG_KEYS = (
    "A NaN or Inf in the indexer reaches no output. It makes attention choose the wrong keys, so "
    "a reply may be wrong although it is finite."
)


def _examine_cache(snapshot: Snapshot) -> Finding | None:
    """Look at the chosen slots: earlier steps' first, then this step's, then unused ones."""
    is_bad = _bad_slots(snapshot)
    if is_bad is None or not (batches := _bad_rows(snapshot)):
        return MLA_DECODE.diagnosis.stored_state(snapshot)
    findings = (_examine(snapshot, rows, is_bad) for rows in batches)
    return next(filter(None, findings), None)


def _examine(snapshot: Snapshot, rows: Tensor, is_bad: Tensor) -> Finding | None:
    chosen = chosen_by(snapshot, rows)
    read = (chosen.places >= 0) & is_bad.flatten()[chosen.places]
    if (earlier := read & (chosen.positions < chosen.cached)).any():
        found = [f"Chosen slots from earlier steps are non-finite: {_listed(chosen, earlier)}."]
        return Finding(Cause.CACHE, found)
    if (written := read & (chosen.positions < chosen.length)).any():
        slots = _listed(chosen, written)
        found = [f"This step's finite inputs were stored as non-finite: {slots}."]
        scale = KV_WRITE.diagnosis.stored_state(snapshot) or Finding(Cause.COMPUTED, [])
        return Finding(scale.cause, found + scale.evidence, blames_write=True)
    if read.any():
        found = [f"Chosen slots past the request's end are non-finite: {_listed(chosen, read)}."]
        return Finding(
            Cause.CACHE_TAIL, found, in_null_block=bool((chosen.blocks[read] == 0).any())
        )
    # When not all pages fit, the probe keeps a request's bad ones, if it can read their format.
    is_float = snapshot.tensors["kv_cache"].tensor.dtype in FLOATS
    if (chosen.is_missing & ((chosen.positions >= chosen.length) | (not is_float))).any():
        return Finding(Cause.UNKNOWN, ["Some of the chosen KV slots were not kept."])
    if _null_slot_could_explain(snapshot, rows, chosen, is_bad):
        found = [
            "The chosen slots are finite, but the first slot of the null block is not.",
            "Suspected: a kernel that loads slot 0 for an empty choice gets zero times NaN.",
        ]
        return Finding(Cause.CACHE_TAIL, found, in_null_block=True)
    return None


def _bad_slots(snapshot: Snapshot) -> Tensor | None:
    """Flag the saved slots that are non-finite. None if there are none to read."""
    if "kv_cache" not in snapshot.tensors or not len(pages := snapshot.tensors["kv_cache"].tensor):
        return None
    form = snapshot.scalars.get("kv_cache_dtype")
    found = [bad for some in pages.split(_PAGES) if (bad := bad_cache_rows(some, form)) is not None]
    return torch.cat(found) if found else None


def _bad_rows(snapshot: Snapshot) -> list[Tensor]:
    """List the bad rows whose choices can be followed, a few at a time."""
    if not {"topk_indices", "kv_cache"} <= snapshot.tensors.keys():
        return []
    rows = snapshot.tensors["topk_indices"].held(snapshot.held_bad_rows())
    return list(rows.split(ROWS)) if len(rows) else []


def _null_slot_could_explain(
    snapshot: Snapshot, rows: Tensor, chosen: Chosen, is_bad: Tensor
) -> bool:
    """Whether it fits the damage. All heads share a slot, so it would have spoilt them all."""
    if not is_bad[snapshot.tensors["block_ids"].tensor == 0, 0].any():
        return False
    bad_heads = non_finite(snapshot.operand("output").take(rows)).any(-1)
    return bool((bad_heads.all(-1) & ~chosen.is_real.all(1)).any())


def _listed(chosen: Chosen, which: Tensor) -> str:
    blocks, offsets = chosen.blocks[which], chosen.offsets[which]
    distinct = blocks.unique().tolist()
    names = [
        f"block {block}, {numbered('offset', set(offsets[blocks == block].tolist()))}"
        for block in distinct[:_BLOCKS_LISTED]
    ]
    more = len(distinct) - _BLOCKS_LISTED
    return "; ".join(names) + (f"; and {more} more blocks" if more > 0 else "")


def _notes(snapshot: Snapshot) -> list[str]:
    """Note the choices that a sound indexer never makes."""
    empty: list[int] = []
    ahead: list[int] = []
    for rows in _bad_rows(snapshot):
        chosen = chosen_by(snapshot, rows)
        empty += rows[~chosen.is_real.any(1)].tolist()
        ahead += rows[(chosen.positions > chosen.own_position).any(1)].tolist()
    wrongs = {"no key": empty, "a later position than its own": ahead}
    found = [
        f"The indexer chose {what} for {numbered('row', rows)}."
        for what, rows in wrongs.items()
        if rows
    ]
    return found + MLA_DECODE.diagnosis.notes(snapshot)


_ATTENTION = Diagnosis(stored_state=_examine_cache, notes=_notes)
DIAGNOSES = {
    SPARSE_MLA: _ATTENTION,
    SPARSE_MLA_LAYER: _ATTENTION,
    INDEXER: Diagnosis(notes=lambda _: [_WRONG_KEYS]),
}
