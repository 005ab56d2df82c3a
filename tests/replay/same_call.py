"""Runs inside `rig.offline`: compares what reaches FlashAttention through vLLM and without it.

vLLM's wrapper is the real one here. Only the kernel's own entry is replaced, by a recorder.
"""

import ast
import inspect
import sys
from importlib import metadata
from types import SimpleNamespace

import torch

from nanprobe.operations.attention.kernels import builds
from rig.offline.parameters import signature_of
from rig.offline.upstream import TensorwiseScales

# The fork's name for a parameter, and then the makers'.
_NAMES = {"is_causal": "causal", "p_dropout": "dropout_p"}
# These change nothing here: a hint for rotary embeddings that are not applied, and a lone rank.
_IDLE = {"is_rotary_interleaved", "cp_world_size"}


class Called(Exception):
    pass


def _recorder(names):
    def record(*args, **given):
        assert given.keys() <= set(names), given.keys() - set(names)
        raise Called(dict(zip(names, args, strict=False)) | given)

    return record


def _arguments(function, given):
    try:
        function(**given)
    except Called as called:
        found = called.args[0]
    if scales := found.pop("scales", None):
        found |= {f"{name}_descale": each for name, each in scales._asdict().items()}
    is_set = lambda x: isinstance(x, torch.Tensor) or x not in (None, False)  # noqa: E731
    return {_NAMES.get(n, n): x for n, x in found.items() if is_set(x) and n not in _IDLE}


def _through_vllm(given):
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    source = metadata.distribution("vllm").locate_file("vllm/vllm_flash_attn/cute/interface.py")
    body = ast.parse(source.read_text()).body
    [entry] = [each for each in body if getattr(each, "name", "") == "_flash_attn_fwd"]
    fa4 = SimpleNamespace(_flash_attn_fwd=_recorder([each.arg for each in entry.args.args]))
    sys.modules["vllm.vllm_flash_attn.cute.interface"] = fa4
    torch.cuda.get_device_capability = lambda: (10, 0)
    for library, name in ((torch.ops._vllm_fa2_C, "varlen_fwd"), (torch.ops._vllm_fa3_C, "fwd")):
        schema = getattr(library, name).default._schema
        setattr(library, name, _recorder([each.name for each in schema.arguments]))
    return _arguments(flash_attn_varlen_func, given)


def _directly(given):
    def checked(name):
        return lambda **x: _recorder(list(x))(**signature_of(name).bind(**x).arguments)

    fa4 = SimpleNamespace(_flash_attn_fwd=checked("_flash_attn_fwd"))
    fa4.TensorwiseScales = TensorwiseScales
    fa2 = SimpleNamespace(_flash_attn_varlen_forward=checked("_flash_attn_varlen_forward"))
    sys.modules["flash_attn.cute"] = SimpleNamespace(interface=fa4)
    sys.modules["flash_attn"] = SimpleNamespace(flash_attn_interface=fa2)
    sys.modules["flash_attn_interface"] = SimpleNamespace()
    torch.ops.flash_attn_3.fwd = checked("fwd")
    return _arguments(getattr(builds, f"upstream_fa{given['fa_version']}"), given)


def assert_same(given):
    forked, direct = _through_vllm(given), _directly(given)
    if given["fa_version"] == 2:  # the makers' function makes its output, and ignores these starts
        forked.pop("out", None)
        if "block_table" in given:
            del forked["cu_seqlens_k"], direct["cu_seqlens_k"]
    assert forked.keys() == direct.keys(), forked.keys() ^ direct.keys()
    for name, each in forked.items():
        assert each is direct[name] or each == direct[name], name
    print("the same call of", len(forked), "arguments")


def assert_fork_has_the_makers_parameters():
    """vLLM's copies of these functions are installed, and only add to the makers' parameters."""
    from vllm.third_party.flashmla import flash_mla_interface

    for name in ("flash_mla_with_kvcache", "flash_mla_sparse_fwd"):
        makers = list(signature_of(name).parameters)
        forked = list(inspect.signature(getattr(flash_mla_interface, name)).parameters)
        assert forked[: len(makers)] == makers
