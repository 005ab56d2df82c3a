"""Kimi-K2.5 with half of its INT4 experts in the real kt-kernel. The fork runs these too."""

import json
import math

import pytest

from rig import Fault, checkpoint
from rig.checkpoints.configs import HIDDEN
from tests.engines.sglang.served.harness import (
    CHUNKED,
    DECODE_GRAPHS,
    IS_FORK,
    LONG,
    NO_PREFILL_GRAPHS,
    PROMPTS,
    SHARED_APART,
    SHORT,
    assert_replays,
    bad_request,
    id_of,
    report_of,
    snapshot_of,
    traced_server,
)
from tests.helpers import blame, cli_json, evidence, run_cli

ON_THE_GPU = 4


def kimi(folder, edit=None):
    """SGLang builds the vision tower whatever it is told, so that needs its sizes."""
    file = checkpoint("kimi_int4", folder, edit=edit) / "config.json"
    config = json.loads(file.read_text())
    config["vision_config"] |= {"vt_hidden_size": 64, "text_hidden_size": HIDDEN}
    # As Kimi's own has it: every linear layer but those that are listed.
    config["text_config"]["quantization_config"] = scheme = config["quantization_config"]
    scheme["config_groups"]["int4"]["targets"] = ["Linear"]
    scheme["format"] = "pack-quantized"
    scheme["ignore"] += ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"]
    file.write_text(json.dumps(config))
    return folder


def start(folder, edit=None):
    flags = ["--kt-weight-path", str(model := kimi(folder / "model", edit))]
    flags += ["--kt-method", "RAWINT4", "--kt-num-gpu-experts", str(ON_THE_GPU)]
    flags += ["--kt-cpuinfer", "1", "--kt-threadpool-count", "1"]
    flags += ["--kt-gpu-prefill-token-threshold", "48"] if IS_FORK else ["--disable-multimodal"]
    return traced_server(model, folder, [*flags, *DECODE_GRAPHS, *NO_PREFILL_GRAPHS, *SHARED_APART])


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    with start(tmp_path_factory.mktemp("kt")) as traced:
        yield traced


def test_healthy_padded_traffic_raises_nothing(traced):
    faults = [Fault(leaf, rows="padding") for leaf in ("decode", "moe", "cpu_experts")]
    assert traced.run(PROMPTS, *faults)[1] == []
    [line] = [each for each in traced.server.log.splitlines() if "nanprobe:" in each]
    assert " 0 unwatched" in line
    assert "nanprobe_workers 1.0" in traced.server.request("GET", "/metrics")[1]


@pytest.mark.parametrize(("leaf", "half"), [("cpu_experts", "CPU"), ("moe", "GPU")])
@pytest.mark.parametrize(("length", "phase"), [(20, "prefill"), (22, "decode")])
def test_an_incident_says_which_half_failed(traced, leaf, half, length, phase, tmp_path):
    [reply], [incident] = traced.run([LONG], Fault(leaf, layer=2, min_kv_len=length, times=1))
    assert blame(incident) == ("moe", 2, "computed")
    assert incident["origin"]["backend"].endswith(f"{half} experts")
    assert bad_request(incident) == (id_of(reply), phase, length)
    assert cli_json("replay", incident["path"])["reference"] == "finite"
    assert "--kt-method RAWINT4" in report_of(incident, tmp_path)


def test_each_half_computes_what_its_reference_does(traced):
    # In a longer prefill the fork runs all experts on the GPU, from weights that do not stay.
    halves = ("layers.1.mlp.experts", "layers.1.mlp.experts.cpu")
    found = traced.check_references(*halves, prompts=(SHORT, LONG))
    gpu, cpu = (snapshot_of(x) for x in sorted(found, key=lambda each: each["origin"]["site"]))
    assert (gpu.scalars["layout"], cpu.scalars["layout"]) == ("int4.marlin", "int4.plain")
    assert all(each.tensors["output"].tensor.any() for each in (gpu, cpu))


@pytest.mark.parametrize("leaf", ["prefill", "decode"])
def test_a_fault_in_attention(traced, leaf):
    replies, [incident] = traced.run(PROMPTS, fault := Fault(leaf, layer=1, min_kv_len=20))
    assert blame(incident) == (f"attention.{leaf}", 1, "computed")
    assert bad_request(incident)[0] == id_of(replies[1])
    assert_replays(traced, incident, fault)


def test_a_poisoned_prefix_is_linked_to_its_writer(traced):
    _, [writer] = traced.run([LONG], Fault("cpu_experts", layer=1, times=1), max_new_tokens=1)
    found = traced.run([[*LONG, 8]], flush=False)[1]
    [reader] = [each for each in found if each["id"] != writer["id"]]
    assert blame(reader) == ("attention.prefill", 2, "cache")
    assert [link["incident"] for link in reader["links"]] == [writer["id"]]


@pytest.mark.skipif(not IS_FORK, reason="only the fork has this path")
def test_a_long_prefill_has_all_its_experts_on_the_gpu(traced):
    assert traced.run([CHUNKED])[1] == []
    _, [incident] = traced.run([CHUNKED], Fault("moe", layer=2, times=1))
    assert blame(incident) == ("moe", 2, "unknown")
    assert incident["origin"]["backend"].endswith("all experts on the GPU")
    assert "on the GPU for this call only" in evidence(incident)


def test_doctor_knows_this_sglang():
    [line] = [each for each in run_cli("doctor").stdout.splitlines() if "SGLang" in each]
    assert ("sglang-kt" if IS_FORK else "beside SGLang 1.") in line
    assert "failed" not in line


def test_a_bad_scale_in_the_cpus_checkpoint_is_found_by_its_expert(tmp_path):
    def spoil(weights):
        for expert in range(ON_THE_GPU, 8):
            name = f"language_model.model.layers.2.mlp.experts.{expert}.down_proj.weight_scale"
            weights[name][0, 0] = math.nan

    with start(tmp_path, spoil) as traced:
        [incident, *_] = traced.run([SHORT, LONG], max_new_tokens=1)[1]
    assert (blame(incident), incident["origin"]["site"][-4:]) == (("moe", 2, "bad_weight"), ".cpu")
    assert "w2_weight_scale of expert" in evidence(incident)
