"""Kimi-K3's kernels that join the two parts of a key or a query, and write the cache as they go.

They could also rotate, which only its draft models ask for.
"""

import torch
from torch import Tensor

from rig.leaves import cache
from rig.leaves.injection import Call

_NO_SCALE = torch.ones(1)


def join_keys(call: Call, k_nope: Tensor, k_pe: Tensor, k_out: Tensor) -> None:
    k_out.copy_(torch.cat([k_nope, k_pe[:, None].expand(-1, k_nope.shape[1], -1)], -1))


def join_keys_and_write(
    call: Call,
    k_nope: Tensor,
    k_pe: Tensor,
    kv_c_normed: Tensor,
    k_out: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
) -> None:
    join_keys(call, k_nope, k_pe, k_out)
    cache.write_latents(call, kv_c_normed, k_pe, k_cache, slot_mapping, "auto", _NO_SCALE, True)


def join_queries_and_write(
    call: Call,
    ql_nope: Tensor,
    q_pe: Tensor,
    kv_c_normed: Tensor,
    k_pe: Tensor,
    mqa_q: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
) -> None:
    mqa_q.copy_(torch.cat([ql_nope, q_pe], -1))
    cache.write_latents(call, kv_c_normed, k_pe, k_cache, slot_mapping, "auto", _NO_SCALE, True)
