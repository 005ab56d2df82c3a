"""Seams that the rig cannot reach, against the installed wheel's source. Nothing here runs them."""

import ast
import inspect
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from nanprobe.engines.vllm.older import split_cache
from nanprobe.engines.vllm.older.mla_bound_prefill import BoundPrefill
from nanprobe.engines.vllm.sites.mla_probes import prefill_name
from nanprobe.incident.snapshot import Saved, Snapshot
from tests.compat.release import MINOR

pytestmark = pytest.mark.skipif(MINOR > 27, reason="tools/seams.py follows these from 0.27 on")
oldest = pytest.mark.skipif(MINOR >= 27, reason="this release no longer has this seam")
newest = pytest.mark.skipif(MINOR != 27, reason="only 0.27 has this seam")


def definition(module, path):
    file = metadata.distribution("vllm").locate_file(f"vllm/{module.replace('.', '/')}.py")
    node = ast.parse(file.read_text())
    for name in path.split("."):
        [node] = [each for each in node.body if getattr(each, "name", None) == name]
    return node


def parameters(module, path):
    return [each.arg for each in definition(module, path).args.args if each.arg != "self"]


def last_returned(module, path):
    return ast.unparse(definition(module, path).body[-1].value).strip("()").split(", ")


@oldest
@pytest.mark.parametrize(("suffix", "name"), [("fi", "FLASHINFER"), ("cudnn", "CUDNN")])
def test_the_other_bound_prefill_kernels(suffix, name):
    module = "model_executor.layers.attention.mla_attention"
    for call in ("new_tokens", "context_chunk"):
        observed = list(inspect.signature(getattr(BoundPrefill, f"_after_{call}")).parameters)
        assert parameters(module, f"MLACommonImpl._run_prefill_{call}_{suffix}") == observed[2:]
    method = SimpleNamespace(__name__=f"_run_prefill_new_tokens_{suffix}")
    impl = SimpleNamespace(scale=1.0, _run_prefill_new_tokens=method)
    assert prefill_name(BoundPrefill(impl)) == name


@newest
def test_flashinfers_prefill_backend():
    module, backend = "v1.attention.backends.mla.prefill.flashinfer", "FlashInferPrefillBackend"
    assert parameters(module, f"{backend}.run_prefill_new_tokens")[:3] == ["q", "k", "v"]
    assert parameters(module, f"{backend}.run_prefill_context_chunk") == ["chunk_idx", *"qkv"]


@pytest.mark.parametrize(
    ("module", "impl"),
    [
        ("cutlass_mla", "CutlassMLAImpl"),
        ("flashattn_mla", "FlashAttnMLAImpl"),
        ("flashmla", "FlashMLAImpl"),
        ("triton_mla", "TritonMLAImpl"),
    ],
)
def test_the_other_decode_kernels(module, impl):
    found = parameters(f"v1.attention.backends.mla.{module}", f"{impl}.forward_mqa")
    assert found == ["q", "kv_c_and_k_pe_cache", "attn_metadata", "layer"]


@pytest.mark.parametrize(
    ("module", "impl"), [("flash_attn", "FlashAttentionImpl"), ("flashinfer", "FlashInferImpl")]
)
def test_the_other_kernels_of_ordinary_attention(module, impl):
    found = parameters(f"v1.attention.backends.{module}", f"{impl}.forward")
    assert found[:7] == ["layer", "query", "key", "value", "kv_cache", "attn_metadata", "output"]


@oldest
@pytest.mark.parametrize(
    "backend", ["flash_attn.FlashAttentionBackend", "flashinfer.FlashInferBackend"]
)
@pytest.mark.parametrize("heads_first", [False, True])
def test_their_caches_are_joined_into_rows_of_a_key_and_its_value(backend, heads_first):
    module, name = backend.split(".")
    axes = last_returned(f"v1.attention.backends.{module}", f"{name}.get_kv_cache_shape")
    sizes = {"2": 2, "num_blocks": 5, "block_size": 4, "num_kv_heads": 3, "head_size": 8}
    cache = torch.arange(960.0).view([sizes[axis] for axis in axes])
    if heads_first:
        cache = cache.transpose(2, 3).contiguous().transpose(2, 3)
    join = split_cache.joiner(cache)
    kept = {"kv_cache": Saved(split_cache.halves(cache)[[3, 1]].contiguous(), "cache")}
    joined = join(None, Snapshot("attention", kept))[1].tensors["kv_cache"].tensor
    assert torch.equal(joined, torch.cat(cache.unbind(axes.index("2")), dim=-1)[[3, 1]])


def test_input_embeddings():
    assert last_returned("v1.worker.gpu_model_runner", "GPUModelRunner._preprocess")[1] == (
        "inputs_embeds"
    )
    if MINOR == 27:
        for method in ("get_mm_embeddings", "dummy_inputs_embeds"):
            found = definition("v1.worker.gpu.model_states.default", f"DefaultModelState.{method}")
            assert ast.unparse(found.returns) == "torch.Tensor"


def test_sleep_reloads_and_rebalancing():
    worker = "v1.worker.gpu_worker"
    assert parameters(worker, "Worker.sleep") == ["level"]
    assert parameters(worker, "Worker.wake_up") == ["tags"]
    assert parameters(worker, "Worker.update_weights") == ["update_info"]
    assert parameters(worker, "Worker.reload_weights") == []
    for method in ("rearrange", "step"):
        assert "is_profile" in parameters("distributed.eplb.eplb_state", f"EplbState.{method}")
