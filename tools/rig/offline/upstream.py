"""A kernel maintainer's machine: FlashAttention's and FlashMLA's own packages, and no vLLM.

The makers' packages are not installed here. Each function takes only the parameters that the real
one has, and hands its call to the stand-in of vLLM's fork, so faults and witnesses are the same.
"""

import inspect
import sys
from collections import namedtuple
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from rig.inside.modules import patchable

# As in flash-attn-4 4.0.0b43, flash-attn 2.8.3 and its hopper folder, and FlashMLA's repository.
# Those after the bar have defaults. tests/compat/test_upstream.py holds FA4's against its wheel.
PARAMETERS = {
    "_flash_attn_fwd": """q k v | qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q
        max_seqlen_k min_seqlen_k page_table softmax_scale causal softcap window_size_left
        window_size_right learnable_sink tile_mn mma_pv_is_rs intra_wg_overlap num_splits pack_gqa
        _arch score_mod mask_mod block_sparse_tensors return_lse out lse aux_tensors aux_scalars
        scales gather_kv_indices scheduler_metadata seqlen_k_per_split disable_scheduler_metadata
        gather_bwd_recompute_p config""",
    "fwd": """q k v | k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q
        seqused_k max_seqlen_q max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin
        seqlens_rotary q_descale k_descale v_descale softmax_scale is_causal window_size_left
        window_size_right attention_chunk softcap is_rotary_interleaved scheduler_metadata
        num_splits pack_gqa sm_margin""",
    "get_scheduler_metadata": """batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv
        headdim cache_seqlens | qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad
        page_size max_seqlen_k_new causal window_size attention_chunk has_softcap num_splits
        pack_gqa sm_margin""",
    "_flash_attn_varlen_forward": """q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k
        dropout_p softmax_scale causal | window_size_left window_size_right softcap alibi_slopes
        return_softmax block_table leftpad_k seqused_k zero_tensors""",
    "flash_mla_with_kvcache": """q k_cache block_table cache_seqlens head_dim_v
        tile_scheduler_metadata | num_splits softmax_scale causal is_fp8_kvcache indices attn_sink
        extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length""",
    "flash_mla_sparse_fwd": "q kv indices sm_scale | d_v attn_sink topk_length",
}
_IN_VLLM = {"page_table": "block_table", "learnable_sink": "s_aux", "is_causal": "causal"}
_IN_VLLM |= {"return_lse": "return_softmax_lse"}
TensorwiseScales = namedtuple("TensorwiseScales", "q k v")


def signature_of(name: str) -> inspect.Signature:
    needed, optional = (each.split() for each in PARAMETERS[name].split("|"))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(each, kind) for each in needed]
        + [inspect.Parameter(each, kind, default=None) for each in optional]
    )


def replace_vllm() -> None:
    fork, mla = patchable("vllm.vllm_flash_attn"), patchable("vllm.v1.attention.ops.flashmla")

    def forward(version: int) -> Callable[..., Any]:
        return lambda **given: _as_in_vllm(fork.flash_attn_varlen_func, version, given)

    _module("flash_attn.cute.interface", _flash_attn_fwd=forward(4))
    vars(sys.modules["flash_attn.cute.interface"])["TensorwiseScales"] = TensorwiseScales
    _module("flash_attn.flash_attn_interface", _flash_attn_varlen_forward=forward(2))
    _module("flash_attn_interface", get_scheduler_metadata=fork.get_scheduler_metadata)
    vars(torch.ops)["flash_attn_3"] = SimpleNamespace(fwd=_checked("fwd", forward(3)))
    names = ("flash_mla_with_kvcache", "flash_mla_sparse_fwd")
    _module("flash_mla.flash_mla_interface", **{name: getattr(mla, name) for name in names})
    vars(sys.modules["flash_mla.flash_mla_interface"])["get_mla_metadata"] = mla.get_mla_metadata
    hidden: Any = {name: None for name in sys.modules if name.partition(".")[0] == "vllm"}
    sys.modules.update(hidden)


def _as_in_vllm(kernel: Callable[..., Any], version: int, given: dict[str, Any]) -> Any:
    given = {_IN_VLLM.get(name, name): each for name, each in given.items()}
    sizes = (given.pop(f"window_size_{side}", None) for side in ("left", "right"))
    window = tuple(-1 if each is None else each for each in sizes)
    if scales := given.pop("scales", None):
        given |= {f"{name}_descale": each for name, each in scales._asdict().items()}
    given["fa_version"] = version
    if "block_table" not in given:  # the makers' functions always return the LSE
        given |= {} if window == (-1, -1) else {"window_size": window}
        return (*kernel(**given | {"return_softmax_lse": True}), None, None)
    given.pop("cu_seqlens_k", None)  # which FA2 wants and does not read
    if "q_v" in given and window == (-1, -1):
        return kernel(**given), None, None, None
    out = given.setdefault("out", torch.empty_like(given["q"]))
    kernel(**given, window_size=window)
    return out, None, None, None


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **given: function(**signature_of(name).bind(*args, **given).arguments)


def _module(path: str, **functions: Callable[..., Any]) -> None:
    parent = None
    for depth, name in enumerate(parts := path.split("."), 1):
        dotted = ".".join(parts[:depth])
        module = sys.modules.setdefault(dotted, ModuleType(dotted))
        if parent:
            setattr(parent, name, module)
        parent = module
    vars(module).update({name: _checked(name, each) for name, each in functions.items()})
