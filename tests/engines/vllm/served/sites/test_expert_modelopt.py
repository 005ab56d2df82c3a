"""ModelOpt's NVFP4 on the modular kernel and in dense GEMMs, at deep and on an FP8 cache."""

import pytest

from rig import checkpoint
from tests.engines.vllm.support import healthy
from tests.engines.vllm.support.experts import Checkpoint, kept_experts, look_at, spoil, warnings
from tests.engines.vllm.support.harness import SHORT, snapshot_of, traced_engine
from tests.helpers import blame, evidence
from tests.replay import offline

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def edit(weights):
        weights["model.layers.2.mlp.experts.2.down_proj.weight_scale_2"].zero_()
        weights["model.layers.1.mlp.experts.3.up_proj.weight_scale"].zero_()  # a matrix of zeros
        weights[f"{DOWN}.weight_scale"][:8].zero_()

    return checkpoint("modelopt", tmp_path_factory.mktemp("modelopt"), edit=edit)


@pytest.fixture(scope="module")
def traced(folder, tmp_path_factory):
    # The monolithic kernel cannot route without normalising, so vLLM takes the modular one.
    # Two groups that are both chosen change no choice, and keep vLLM's router in PyTorch.
    options = {"hf_overrides": {"norm_topk_prob": False, "n_group": 2, "topk_group": 2}}
    options["kv_cache_dtype"] = "fp8"
    with traced_engine(folder, tmp_path_factory.mktemp("deep"), "deep", **options) as traced:
        yield traced


def test_the_check_at_load_names_a_zero_global_scale_and_no_zero_block_scale(traced):
    [line] = warnings(traced)
    found = "model.layers.2.mlp.experts.routed_experts.w2_weight_scale_2 is zero for expert 2."
    assert line.endswith(f"after loading: {found}")


def test_healthy_calls_agree_with_their_references(traced):
    modules = "0.input_layernorm", "1.input_layernorm", "act_fn", "o_proj", "mlp.gate"
    sites = {"layers.1.mlp.experts": "NVFP4", "0.mlp.gate_up_proj": "NVFP4", DOWN: "NVFP4"}
    sites |= {"attention.decode": "FP8", "kv_write": "FP8", "prefill_context": "bf16"}
    healthy.check(traced, sites | dict.fromkeys(modules, "bf16"))


def test_the_modular_kernel(traced, folder):
    incident, snapshot = look_at(traced, 1)
    assert blame(incident) == ("moe", 1, "computed")
    assert incident["origin"]["backend"] == "TrtLlmNvFp4ExpertsModular, NVFP4 FLASHINFER_TRTLLM"
    assert snapshot.scalars["method"] == "ModelOptNvFp4FusedMoE"
    files = Checkpoint(folder, 1)
    assert kept_experts(snapshot) == files.choices(snapshot)[-1]
    assert kept_experts(snapshot) == set(snapshot.tensors["topk_ids"].tensor[-1].tolist())
    assert files.error(snapshot) < 0.2
    assert offline.kernel_agrees(incident["path"])


def test_a_dense_gemm_with_a_bad_scale(traced):
    with traced.edited_weight(f"{DOWN}.weight_scale", spoil(100)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert blame(incident) == ("linear", 0, "bad_weight")
    origin = incident["origin"]
    assert (origin["site"], origin["backend"]) == (DOWN, "CutlassNvFp4LinearKernel")
    assert "The parameter weight_scale has" in evidence(incident)
    snapshot = snapshot_of(incident)
    assert snapshot.scalars["layout"] == "nvfp4.cutlass"
    scales = {"weight_scale", "weight_global_scale", "input_global_scale_inv", "alpha"}
    assert scales | {"weight", "input"} <= snapshot.tensors.keys()


def test_a_dense_gemm_with_finite_scales_is_not_put_down_to_its_zero_blocks(traced):
    with traced.edited_weight(f"{DOWN}.alpha", lambda alpha: alpha.fill_(1e38)):
        _, [incident] = traced.run([SHORT], max_tokens=1)
    assert incident["origin"]["site"] == DOWN
    assert incident["cause"] == "overflow"
    assert "In the reference, output reaches" in evidence(incident)
