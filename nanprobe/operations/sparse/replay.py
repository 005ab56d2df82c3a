"""Sparse MLA is replayed and cut down as a decode is, but its choices must follow its keys."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.attention import MLA_DECODE
from nanprobe.operations.attention.kernels.builds import FLASH_ATTENTION, FLASHMLA
from nanprobe.operations.common.call import Fork, Kernel, Noise, Prepare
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


def _noise_for(snapshot: Snapshot, name: str) -> Noise | None:
    is_mixed = snapshot.scalars.get("kv_cache_dtype") == "fp8_ds_mla"
    return mixed_slots if is_mixed and name == "kv_cache" else None


def mixed_slots(seed: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Make slots of fp8_ds_mla: a latent in FP8, a scale for each quarter, and a rotary part."""
    from numpy.random import RandomState

    random, slots = RandomState(seed), -(-count // 656)
    latent = torch.from_numpy(random.standard_normal((slots, 512))).float().to(torch.float8_e4m3fn)
    scales = torch.from_numpy(2.0 ** random.randint(-1, 2, (slots, 4))).float()
    rotary = torch.from_numpy(random.standard_normal((slots, 64))).float().bfloat16()
    parts = [each.view(torch.uint8) for each in (latent, scales, rotary)]
    return torch.cat(parts, 1).flatten()[:count].to(dtype)


def _backend(name: str, prepare: Prepare, fork: Fork | None = None) -> Kernel:
    packages = ("vllm",) if fork else ("flashinfer",)
    return Kernel(name, prepare, recorded_as=f"{name}$", packages=packages, fork=fork)


REPLAYS = {
    SPARSE_MLA: replace(
        MLA_DECODE.replay,
        kernels=[
            _backend("FLASHINFER_MLA_SPARSE", kernels.flashinfer_call),
            _backend("FLASH_ATTN_MLA_SPARSE", partial(kernels.flash_attn_call, 3), FLASH_ATTENTION),
            _backend(
                "FLASH_ATTN_MLA_SPARSE_FA4", partial(kernels.flash_attn_call, 4), FLASH_ATTENTION
            ),
            _backend("FLASHMLA_SPARSE", kernels.flashmla_call, FLASHMLA),
        ],
        reindex=_reindex,
        randomize=_choose_newest,
        noise_for=_noise_for,
    )
}
