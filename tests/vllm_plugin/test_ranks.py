"""Several ranks write on their own, and the origin is found offline."""

import shutil

import pytest

from rig import Fault, Server
from tests.helpers import affected, blame, cli_json, run_cli, wait_until
from tests.vllm_plugin.generated_code import probed_producers, traced_graphs
from tests.vllm_plugin.harness import LONG, SHORT, traced_engine


def serve(model, folder, **options):
    env = {"NANPROBE": "1", "NANPROBE_DIR": str(folder / "incidents")}
    return Server(model, folder, env=env, max_num_batched_tokens=64, **options)


def wait_for_incidents(server, count):
    wait_until(lambda: server.log.count("Next: nanprobe show") >= count)


@pytest.fixture(scope="module")
def production(model, tmp_path_factory):
    """One run of everything at once, with a fault in rank 1's decode kernel."""
    folder = tmp_path_factory.mktemp("production")
    options = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "async_scheduling": True}
    with serve(model("kimi"), folder, mode="full", cache=folder / "cache", **options) as server:
        server.plant(Fault("decode", layer=1, rank=1, min_kv_len=22))
        assert server.complete(SHORT, logprobs=1)[0] == 200
        assert server.complete(LONG, logprobs=1, max_tokens=8, request_id="unlucky")[0] == 400
        assert server.complete(SHORT, logprobs=1)[0] == 200
        wait_for_incidents(server, 2)
    return folder


def test_tensor_ranks_in_the_production_configuration(production):
    [incident] = cli_json("list", production / "incidents")
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert (incident["origin"]["rank"], incident["origin"]["backend"]) == (1, "FLASHINFER_MLA")
    assert [(each["rank"], each["cause"]) for each in incident["victims"]] == [(0, "bad_input")]
    [request] = incident["batch"]["requests"]
    assert (request["kv_len"], request["id"][:12]) == (22, "cmpl-unlucky")
    assert (incident["batch"]["graph_mode"], incident["unwatched"]) == ("full", [])
    environment = incident["environment"]
    assert environment["architecture"] == "KimiK25ForConditionalGeneration"
    assert (environment["kv_cache_dtype"], environment["async_scheduling"]) == ("fp8", True)


def test_folders_copied_off_two_hosts_are_merged(production, tmp_path):
    for folder in (production / "incidents").iterdir():
        host = "host a" if "rank0" in folder.name else "host b"
        shutil.copytree(folder, tmp_path / host / "nanprobe" / folder.name)
    lines = run_cli("show", tmp_path).stdout.splitlines()
    assert "in layer 1 on rank 1 at KV length 22" in lines[0]
    assert any(line.split()[:3] == ["victim", "rank", "0"] for line in lines)


def test_no_probe_reads_inside_a_fusion_pattern(production):
    graphs = traced_graphs(production / "cache")
    assert len(graphs) == 2
    for graph in graphs:
        assert "vllm.all_reduce" in graph
        output, given = probed_producers(graph)
        # The last GEMM before its all-reduce, and the result of the whole add-and-norm pattern.
        assert "linear(" in output
        assert "down_proj" in output
        assert "rms_norm" in given


def test_pipeline_stages(model, tmp_path):
    with traced_engine(model("nvfp4"), tmp_path, pipeline_parallel_size=2) as traced:
        assert traced.run([SHORT, LONG])[1] == []
        replies, [early] = traced.run([SHORT, LONG], Fault("decode", layer=0, min_kv_len=22))
        _, [late] = traced.run([SHORT, LONG], Fault("prefill", layer=2, min_kv_len=20))
    assert (blame(early), early["origin"]["rank"]) == (("attention.decode", 0, "computed"), 0)
    assert affected(early) == [replies[1].id]
    assert [(each["rank"], each["cause"]) for each in early["victims"]] == [(1, "bad_input")]
    assert (blame(late), late["origin"]["rank"]) == (("attention.prefill", 2, "computed"), 1)
    assert late["victims"] == late["unwatched"] == []


def test_data_parallel_replicas_and_their_idle_steps(model, tmp_path):
    with serve(model("nvfp4"), tmp_path, data_parallel_size=2) as server:
        assert server.complete(SHORT, dp_rank=1)[0] == 200  # so that it has had live rows
        server.plant(Fault("decode", dp_rank=1, rows="all", witness=True))
        assert server.complete(LONG, dp_rank=0, logprobs=1)[0] == 200
        assert server.witnesses()  # replica 1 ran dummy steps, and every row of them was NaN

        server.plant(Fault("prefill", layer=1, dp_rank=1))
        assert server.complete(LONG, dp_rank=1, logprobs=1)[0] == 400
        wait_for_incidents(server, 1)
    [incident] = cli_json("list", tmp_path / "incidents")
    assert (blame(incident), incident["origin"]["rank"]) == (
        ("attention.prefill", 1, "computed"),
        1,
    )
    assert (incident["victims"], incident["environment"]["parallel"]["dp_rank"]) == ([], 1)
