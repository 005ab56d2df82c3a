"""A kernel maintainer's machine: FlashAttention's and FlashMLA's own packages, and no vLLM.

The makers' packages are not installed here. Each function takes only the parameters that the real
one has, and hands its call to the stand-in of vLLM's fork, so faults and witnesses are the same.
"""

import sys
from collections import namedtuple
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from rig.inside.modules import patchable
from rig.offline.parameters import signature_of

_IN_VLLM = {"page_table": "block_table", "learnable_sink": "s_aux", "is_causal": "causal"}
_IN_VLLM |= {"return_lse": "return_softmax_lse"}
TensorwiseScales = namedtuple("TensorwiseScales", "q k v")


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
