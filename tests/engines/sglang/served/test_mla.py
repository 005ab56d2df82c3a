"""A DeepSeek under SGLang's default graphs and overlap scheduler, through its HTTP server."""

import json
import math
import traceback

import psutil
import pytest

from rig import Fault, checkpoint
from rig.sglang import Server
from tests.engines.sglang.served.harness import (
    CHUNKED,
    DECODE_GRAPHS,
    LONG,
    PREFILL_GRAPHS,
    PROMPTS,
    SHARED_APART,
    SHORT,
    assert_replays,
    bad_request,
    id_of,
    report_of,
    served,
    snapshot_of,
    traced_server,
)
from tests.helpers import blame, cli_json, evidence, run_cli, wait_until

FLAGS = [*DECODE_GRAPHS, *PREFILL_GRAPHS, *SHARED_APART, "--enable-mixed-chunk"]


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    with traced_server(model("moe"), tmp_path_factory.mktemp("mla"), FLAGS) as traced:
        traced.at_start, traced.served = traced.incidents(), served(traced.server)
        yield traced


def test_start_up_spends_no_incident_and_stays_on_loopback(traced):
    assert traced.at_start == []
    assert "tracing is on at level standard on rank 0: 27 sites, 0 unwatched" in traced.server.log
    [stack] = traced.server.on_ranks(lambda _: [each.name for each in traceback.extract_stack()])
    assert "event_loop_overlap" in stack
    first = psutil.Process(traced.server.pid)
    sockets = [x for each in (first, *first.children(True)) for x in each.net_connections("inet")]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_when_off_it_is_inert_and_the_tokens_are_the_same(traced, model, tmp_path):
    with Server(
        model("moe"), tmp_path, FLAGS, env={"NANPROBE_DIR": str(tmp_path / "out")}
    ) as plain:
        assert served(plain) == traced.served
        [loaded] = plain.on_ranks(lambda _: [*__import__("sys").modules])
        assert "nanprobe_" not in plain.request("GET", "/metrics")[1]
    ours = {name for name in loaded if name.startswith("nanprobe")}
    assert ours == {"nanprobe", "nanprobe.engines", "nanprobe.engines.sglang", "nanprobe.errors"}
    assert not (tmp_path / "out").exists()


def test_nan_in_every_padding_row_and_so_in_slot_0_raises_nothing(traced):
    faults = [Fault(leaf, rows="padding") for leaf in ("decode", "moe", "cache_write")]
    replies, incidents = traced.run([*PROMPTS, CHUNKED], *faults)
    assert incidents == []
    assert not any("!" in reply["text"] for reply in replies)
    pool = lambda scheduler: scheduler.tp_worker.model_runner.token_to_kv_pool  # noqa: E731
    assert traced.server.on_ranks(lambda each: bool(pool(each).kv_buffer[1][0].isnan().any())) == [
        True
    ]


def test_a_decode_fault_under_graph_replay(traced):
    fault = Fault("decode", layer=1, min_kv_len=22)
    replies, [incident] = traced.run(PROMPTS, fault, Fault("cache_write", rows="padding"))
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert bad_request(incident) == (id_of(replies[1]), "decode", 22)
    batch = incident["batch"]
    assert (batch["graph_mode"], batch["tokens"], batch["padded_tokens"]) == ("full", 3, 4)
    assert ["!" in reply["text"] for reply in replies] == [False, True, False]
    result = assert_replays(traced, incident, fault)
    assert result["native_details"]["flag"] == "--attention-backend flashinfer"
    assert None not in [each["cures"] for each in result["what_if"]]


def test_a_prefill_fault_is_minimised_to_a_script(traced, tmp_path):
    fault = Fault("prefill", layer=2, min_kv_len=13)
    replies, [incident] = traced.run(PROMPTS, fault)
    assert blame(incident) == ("attention.prefill", 2, "computed")
    assert bad_request(incident) == (id_of(replies[1]), "prefill", 20)
    assert incident["batch"]["graph_mode"] == "piecewise"
    assert_replays(traced, incident, fault)
    small, script = tmp_path / "small.safetensors", tmp_path / "repro.py"
    found = traced.replay_json("minimize", incident["path"], "-o", small, faults=[fault])
    assert (found["requests"], found["kv_len"]) == (1, 13)
    assert run_cli("replay", small, "--script", script).exit_code == 0
    assert [traced.replay(script, faults=each).returncode for each in ([fault], [])] == [1, 0]


def test_an_moe_fault_keeps_the_input_that_the_experts_overwrote(traced):
    replies, [incident] = traced.run([LONG], Fault("moe", layer=2, min_kv_len=22, times=1))
    assert blame(incident) == ("moe", 2, "computed")
    assert bad_request(incident) == (id_of(replies[0]), "decode", 22)
    assert snapshot_of(incident).tensors["input"].tensor.isfinite().all()
    assert cli_json("replay", incident["path"])["reference"] == "finite"


def test_a_bad_write_is_blamed_and_not_the_kernel_that_read_it(traced):
    _, [incident] = traced.run([LONG], Fault("cache_write", layer=1, min_kv_len=21, times=1))
    assert blame(incident) == ("kv_write", 1, "computed")


def test_a_poisoned_prefix_is_linked_to_its_writer_until_the_cache_is_flushed(traced, tmp_path):
    _, [writer] = traced.run([LONG], Fault("prefill", layer=0, times=1), max_new_tokens=1)
    [reply], found = traced.run([[*LONG, 8, 9]], flush=False)
    [reader] = [each for each in found if each["id"] != writer["id"]]
    assert (reply["meta_info"]["cached_tokens"], reply["text"]) == (20, "!!!!")
    assert blame(reader) == ("attention.prefill", 1, "cache")
    assert reader["links"] == [{"relation": "written_by", "incident": writer["id"]}]
    assert "/flush_cache" in evidence(reader)
    _, [fresh] = traced.run([[*LONG, 8, 9]], Fault("decode", layer=2, times=1))
    assert (blame(fresh), fresh["links"]) == (("attention.decode", 2, "computed"), [])


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_check_goes_from_a_reply_to_its_incident_and_a_report(traced, tmp_path, path):
    traced.clear()
    traced.server.plant(Fault("prefill", layer=1))
    bodies = {
        "/generate": {"input_ids": LONG, "sampling_params": {"max_new_tokens": 12}},
        "/v1/completions": {"model": "", "prompt": LONG, "max_tokens": 12, "logprobs": 1},
    }
    status, reply = traced.server.request("POST", path, bodies[path])
    [incident] = traced.incidents()
    (file := tmp_path / "reply.json").write_text(json.dumps(reply))
    found = json.loads(run_cli("check", file, "--incidents", traced.folder, "--json").stdout)
    assert (status, [each["id"] for each in found["incidents"]]) == (200, [incident["id"]])
    report = report_of(incident, tmp_path)
    assert "python -m sglang.launch_server" in report
    assert "vllm" not in (report + run_cli("show", incident["path"]).stdout).lower()


def test_healthy_calls_agree_with_their_references(traced):
    sites = "layers.1.self_attn.prefill", "layers.2.self_attn.decode", "layers.0.mlp"
    traced.check_references(*sites, "layers.1.mlp.experts", "2.mlp.shared_experts", "logits")


def test_status_pause_and_the_metrics(traced):
    traced.run([SHORT], Fault("decode", layer=0))
    metrics = lambda: traced.server.request("GET", "/metrics")[1]  # noqa: E731
    wait_until(lambda: 'nanprobe_incidents_total{cause="computed",rank="0"}' in metrics())
    assert "sglang:" in metrics()
    [worker] = cli_json("status", traced.folder)["workers"]
    assert (worker["state"], worker["unwatched"]) == ("armed", 0)
    assert run_cli("pause", traced.folder).exit_code == 0
    try:
        assert traced.run([SHORT], Fault("decode", layer=1))[1] == []
    finally:
        assert run_cli("resume", traced.folder).exit_code == 0
    assert len(traced.run([SHORT], Fault("decode", layer=1))[1]) == 1


@pytest.mark.parametrize(
    ("weight", "site"),
    [
        ("model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp"),
        ("model.layers.1.mlp.gate.weight", "model.layers.1.mlp.experts"),
        ("model.layers.2.mlp.shared_experts.down_proj.weight", "model.layers.2.mlp.shared_experts"),
        ("model.layers.2.self_attn.q_b_proj.weight", "model.layers.2.self_attn.prefill"),
        ("lm_head.weight", "logits"),
    ],
)
def test_a_bad_weight_that_an_update_brought(traced, model, tmp_path, weight, site):
    def update(folder):
        body = {"model_path": str(folder)}
        assert traced.server.request("POST", "/update_weights_from_disk", body)[0] == 200
        return traced.server.on_ranks(lambda each: each.nanprobe_tracer._link.epoch)[0]

    spoilt = checkpoint("moe", tmp_path, edit=lambda weights: weights[weight][0, 0].fill_(math.nan))
    epoch = update(spoilt)
    try:
        _, [incident] = traced.run([SHORT], max_new_tokens=1)
    finally:
        assert update(model("moe")) > epoch
    assert (incident["origin"]["site"], incident["cause"]) == (site, "bad_weight")


def test_releasing_memory_ends_the_reads_of_weights(traced):
    epoch = lambda: traced.server.on_ranks(lambda x: x.nanprobe_tracer._link.epoch)[0]  # noqa: E731
    traced.clear()
    before = epoch()
    for step in ("release", "resume"):
        body = {"tags": ["weights"]}
        assert traced.server.request("POST", f"/{step}_memory_occupation", body)[0] == 200
    assert epoch() == before + 2
    assert traced.run([SHORT])[1] == []
