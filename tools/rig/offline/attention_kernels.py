"""Puts attention's stand-ins where the kernels are defined, since no backend imports them here."""

from typing import Any

import torch

from rig.inside import dense_kernels, hopper_kernels, sparse_kernels, tokenspeed_kernels, tuner
from rig.inside.binding import Binder, StandIn
from rig.inside.modules import patchable
from rig.leaves import attention, paged

_OPS = "vllm.v1.attention.ops"


def install(binder: Binder) -> None:
    def swap(module: str, name: str, leaf: str, stand_in: StandIn, ignore: list[str]) -> None:
        real = getattr(patchable(module), name)
        setattr(patchable(module), name, binder.function(real, leaf, stand_in, ignore))

    _flash_attention(binder)
    tokenspeed_kernels.install(binder)
    hopper_kernels.flashmla(binder, patchable(f"{_OPS}.flashmla"))
    dense_kernels.trtllm_context(binder, patchable("flashinfer.prefill"))
    dense_kernels.trtllm_decode(binder, patchable("flashinfer.decode"))
    dense_kernels.triton(binder, patchable(f"{_OPS}.triton_unified_attention"))

    hints = ["seq_lens", "max_q_len", "max_kv_len", "batch_size", "workspace_buffer", "o_sf_scale"]
    prefill = "trtllm_ragged_attention_deepseek", "prefill", attention.ragged_prefill
    swap("flashinfer.prefill", *prefill, hints)
    hints = ["qk_nope_head_dim", "qk_rope_head_dim", "max_seq_len", "max_q_len", "backend"]
    decode = "trtllm_batch_decode_with_kv_cache_mla", "decode", paged.decode
    swap("flashinfer.decode", *decode, [*hints, "workspace_buffer", "out"])  # it returns its own
    module = patchable("flashinfer.decode")
    setattr(module, decode[0], tuner.mla_decode(getattr(module, decode[0])))
    hints = ["v_buffer", "attn_logits", "num_kv_splits", "page_size", "is_mla"]
    by_row = "decode_attention_fwd", "decode", paged.triton_decode
    swap(f"{_OPS}.triton_decode_attention", *by_row, hints)
    patchable(f"{_OPS}.merge_attn_states", as_cuda=True)
    binder.operator(torch.ops._C.merge_attn_states.default, "merge", attention.merge)
    sparse_kernels.install_attention(binder)  # last, since it diverts some calls of the above


def _flash_attention(binder: Binder) -> None:
    """One function is three leaves, which an engine tells apart by the backend that calls it."""
    module = patchable("vllm.vllm_flash_attn")
    real = module.flash_attn_varlen_func
    hints = ["max_seqlen_q", "max_seqlen_k", "fa_version", "num_splits"]
    ragged = binder.function(real, "prefill", attention.prefill, hints)
    absorbed = hopper_kernels.absorbed_decode(binder, real)
    by_page = dense_kernels.paged_flash_attention(binder, real)

    def kernel(**given: Any) -> Any:
        leaf = absorbed if "q_v" in given else by_page if "block_table" in given else ragged
        return leaf(**given)

    module.flash_attn_varlen_func = kernel
    dense_kernels.scheduler(binder, module)
    patchable("vllm.v1.attention.backends.fa_utils")  # spares each command its import
