"""Sparse MLA is replayed and cut down as a decode is, but its choices must follow its keys."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.attention import MLA_DECODE
from nanprobe.operations.common.call import Kernel, Prepare
from nanprobe.operations.common.rows import Part, holding
from nanprobe.operations.sparse import SPARSE_MLA, kernels
from nanprobe.operations.sparse.chosen import ROWS, chosen_by


def _reindex(snapshot: Snapshot, parts: Sequence[Part], padding: int) -> None:
    """Renumber the choices, and drop those whose keys were cut off. No row is left with none."""
    MLA_DECODE.replay.reindex(snapshot, parts, padding)
    saved = snapshot.operand("topk_indices")
    choices, first = saved.tensor.clone(), 0
    for part in parts:
        own, keys = choices[first : first + len(part.rows)], part.keys or range(0)
        had_some = (own >= 0).any(1)
        own.copy_((own - keys.start).where((own >= keys.start) & (own < keys.stop), -1))
        own[had_some & (own < 0).all(1), 0] = 0
        first += len(part.rows)
    snapshot.tensors["topk_indices"] = holding(saved, choices)


def _choose_newest(snapshot: Snapshot) -> Snapshot:
    """Let each row choose its newest keys, since the recorded choices follow from the text."""
    saved = snapshot.operand("topk_indices")
    own = torch.zeros(len(saved.tensor), 1)  # without the pages, each row gets the first key
    with contextlib.suppress(UnavailableError):
        batches = saved.row_numbers().split(ROWS)
        own = torch.cat([chosen_by(snapshot, rows).own_position for rows in batches])
    newest = (own - torch.arange(saved.tensor.shape[1])).clamp(min=-1).to(saved.tensor.dtype)
    chosen = {"topk_indices": replace(saved, tensor=newest)}
    return replace(snapshot, tensors=snapshot.tensors | chosen)


def _backend(name: str, prepare: Prepare, *packages: str) -> Kernel:
    return Kernel(name, prepare, recorded_as=f"{name}$", packages=packages or ("vllm",))


REPLAYS = {
    SPARSE_MLA: replace(
        MLA_DECODE.replay,
        kernels=[
            _backend("FLASHINFER_MLA_SPARSE", kernels.flashinfer_call, "flashinfer"),
            _backend("FLASH_ATTN_MLA_SPARSE", partial(kernels.flash_attn_call, 3)),
            _backend("FLASH_ATTN_MLA_SPARSE_FA4", partial(kernels.flash_attn_call, 4)),
            _backend("FLASHMLA_SPARSE", kernels.flashmla_call),
        ],
        reindex=_reindex,
        randomize=_choose_newest,
    )
}
