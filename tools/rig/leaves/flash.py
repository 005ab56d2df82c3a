"""FlashAttention's and FlashMLA's kernels over the paged cache, and the plans that they take."""

import zlib
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from rig.leaves.attention import spans_of
from rig.leaves.injection import Call
from rig.leaves.paged import Varlen, attend_pages

_FLASHMLA_PAGE = 64


@dataclass(frozen=True)
class Planned:
    """What FA3 shares the work among multiprocessors by, apart from the lengths."""

    batch_size: int
    max_seqlen_q: int
    num_heads_q: int
    num_heads_kv: int
    headdim: int
    headdim_v: int | None
    qkv_dtype: torch.dtype
    page_size: int
    causal: bool
    window_size: tuple[int, int]
    num_splits: int


def schedule(_: Call, planned: Planned) -> Tensor:
    """A stand-in needs no plan. This is a digest, so that a witness shows what it was made for."""
    return torch.tensor([zlib.crc32(repr(astuple(planned)).encode()) >> 1], dtype=torch.int32)


def attention(call: Call, operands: Varlen, s_aux: Tensor | None, fa_version: int) -> None:
    if s_aux is not None and (fa_version == 2 or s_aux.element_size() != 2):
        raise RuntimeError("sinks need FA3 or FA4, and a 16-bit dtype")
    if operands.q.dtype != operands.k.dtype:
        raise RuntimeError("query and key must have the same dtype")
    operands.attend(call, s_aux)


@dataclass(frozen=True)
class Absorbed:
    """FA3's form of MLA: `q` and `k` are the rotary parts, and `q_v` meets the latents in `v`."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_v: Tensor
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor


def absorbed_decode(
    call: Call, operands: Absorbed, softmax_scale: float, causal: bool, fa_version: int
) -> Tensor:
    rotary, latents = operands.k, operands.v
    width = latents.shape[-1]
    if fa_version != 3 or latents.element_size() == 1:
        raise RuntimeError("MLA decode needs FA3, and a 16-bit cache")
    if rotary.data_ptr() != latents.data_ptr() + width * latents.element_size():
        raise NotImplementedError("the rig's keys are a latent and then its rotary part")
    # Joining the two with a copy would read the blocks that are not mapped.
    keys = latents.as_strided((*latents.shape[:-1], width + rotary.shape[-1]), latents.stride())
    query = torch.cat([operands.q_v, operands.q], -1)
    output = query.new_zeros(*query.shape[:2], width)
    batch = spans_of(operands.cu_seqlens_q.tolist()), operands.block_table, operands.seqused_k
    attend_pages(call, query, (keys, latents), output, *batch, (softmax_scale, 1), causal)
    return output


@dataclass(frozen=True)
class Uniform:
    """FlashMLA's operands. `q` is [requests, tokens, heads, width]."""

    q: Tensor
    k_cache: Tensor
    block_table: Tensor
    cache_seqlens: Tensor
    head_dim_v: int
    softmax_scale: float
    causal: bool

    def attend(self, call: Call, q_scale: float, k_scale: float) -> tuple[Tensor, Tensor]:
        requests, tokens = self.q.shape[:2]
        if self.k_cache.shape[1] != _FLASHMLA_PAGE or self.q.dtype != self.k_cache.dtype:
            raise RuntimeError("FlashMLA needs pages of 64, and a query in the cache's dtype")
        dtype = torch.bfloat16 if self.q.element_size() == 1 else self.q.dtype
        output = torch.zeros(*self.q.shape[:-1], self.head_dim_v, dtype=dtype)
        lse = attend_pages(
            call,
            self.q.flatten(0, 1),
            (self.k_cache, self.k_cache[..., : self.head_dim_v]),
            output.flatten(0, 1),
            spans_of(range(0, requests * tokens + 1, tokens)),
            self.block_table,
            self.cache_seqlens,
            (self.softmax_scale * q_scale * k_scale, k_scale),
            self.causal,
        )
        return output, lse.unflatten(1, (requests, tokens)).transpose(0, 1)


def flashmla(call: Call, operands: Uniform) -> tuple[Tensor, Tensor]:
    if operands.q.element_size() == 1:
        raise RuntimeError("FlashMLA has another kernel for FP8")
    return operands.attend(call, 1, 1)


def flashmla_fp8(
    call: Call, operands: Uniform, descale_q: Tensor, descale_k: Tensor
) -> tuple[Tensor, Tensor]:
    return operands.attend(call, float(descale_q), float(descale_k))


def flashmla_schedule(
    _: Call, cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """As with `schedule`, the plan only tells what it was made for."""
    tiles = torch.zeros(1, 8, dtype=torch.int32)
    tiles[0, :2] = torch.tensor([num_q_tokens_per_head_k, num_heads_k])
    return tiles, torch.nn.functional.pad(cache_seqlens, (1, 0))
