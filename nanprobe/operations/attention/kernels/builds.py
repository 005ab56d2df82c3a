"""FlashAttention and FlashMLA, each as vLLM's fork and as its makers' own package.

Every function for FlashAttention takes the arguments of vLLM's `flash_attn_varlen_func`, and makes
the call that it makes. `plan` has those of `get_scheduler_metadata`, if FA3 planned ahead.
"""

from typing import Any

import torch

from nanprobe.operations.common.call import Builds, Fork

FLASH_ATTENTION = Fork("FlashAttention", "vllm_flash_attn.cmake")
FLASHMLA = Fork("FlashMLA", "flashmla.cmake")


def of_flash_attention(version: int, why_only_vllm: str = "") -> Builds:
    known = {
        2: (upstream_fa2, "flash_attn"),
        3: (upstream_fa3, "flash_attn_interface (FlashAttention 3)"),
        4: (upstream_fa4, "flash_attn.cute (FlashAttention 4)"),
    }
    if why_only_vllm or version not in known:
        why = why_only_vllm or "vLLM chooses the version of FlashAttention"
        return Builds(vllm_flash_attn, why_only_vllm=why)
    return Builds(vllm_flash_attn, *known[version])


def of_flashmla(why_only_vllm: str = "") -> Builds:
    upstream = None if why_only_vllm else upstream_flashmla
    return Builds(vllm_flashmla, upstream, "flash_mla", why_only_vllm=why_only_vllm)


def vllm_flash_attn(plan: dict[str, Any] | None = None, **given: Any) -> Any:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    if plan:
        given["scheduler_metadata"] = get_scheduler_metadata(**plan)
    return flash_attn_varlen_func(**given)


def upstream_fa4(fa_version: int, return_softmax_lse: bool = False, **given: Any) -> Any:
    from flash_attn.cute import interface  # type: ignore[import-not-found]

    names = {"block_table": "page_table", "s_aux": "learnable_sink"}
    given = {names.get(name, name): each for name, each in given.items() if each is not None}
    left, right = (None if size < 0 else size for size in given.pop("window_size", (-1, -1)))
    if "v_descale" in given and hasattr(interface, "TensorwiseScales"):
        scales = (given.pop(f"{name}_descale", None) for name in "qkv")
        given["scales"] = interface.TensorwiseScales(*scales)
    given = {"softcap": 0.0, "num_splits": 0} | given  # vLLM's defaults
    result = interface._flash_attn_fwd(
        window_size_left=left, window_size_right=right, return_lse=return_softmax_lse, **given
    )
    return result[:2] if return_softmax_lse else result[0]


def upstream_fa3(fa_version: int, return_softmax_lse: bool = False, **given: Any) -> Any:
    import flash_attn_interface  # type: ignore[import-not-found]

    names = {"block_table": "page_table", "causal": "is_causal"}
    given = {names.get(name, name): each for name, each in given.items() if each is not None}
    if plan := given.pop("plan", None):
        given["scheduler_metadata"] = flash_attn_interface.get_scheduler_metadata(**plan)
    left, right = given.pop("window_size", (-1, -1))
    result = torch.ops.flash_attn_3.fwd(window_size_left=left, window_size_right=right, **given)
    return result[:2] if return_softmax_lse else result[0]


def upstream_fa2(fa_version: int, return_softmax_lse: bool = False, **given: Any) -> Any:
    from flash_attn import flash_attn_interface  # type: ignore[import-not-found]

    out, (left, right) = given.pop("out"), given.pop("window_size", (-1, -1))
    # It has no `num_splits`. With pages it reads `seqused_k`, but still wants `cu_seqlens_k`.
    given = {name: x for name, x in given.items() if x is not None and name != "num_splits"}
    given.setdefault("cu_seqlens_k", torch.zeros_like(given["cu_seqlens_q"]))
    result = flash_attn_interface._flash_attn_varlen_forward(
        dropout_p=0.0, window_size_left=left, window_size_right=right, **given
    )
    output = result[0] if out is None else out.copy_(result[0])
    return (output, result[1]) if return_softmax_lse else output


def vllm_flashmla() -> Any:
    from vllm.v1.attention.ops import flashmla

    return flashmla


def upstream_flashmla() -> Any:
    from flash_mla import flash_mla_interface  # type: ignore[import-not-found]

    return flash_mla_interface
