"""The reported deployment: Kimi in NVFP4 over two ranks, with an FP8 cache, behind HTTP."""

import pytest

from rig import Fault, Server
from tests.engines.vllm.support.harness import LONG, SHORT
from tests.helpers import blame, cli_json, wait_until
from tests.tracer.models import traffic

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    env = {"NANPROBE": "1", "NANPROBE_DIR": str(folder / "incidents")}
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # spares three more imports of vLLM
    options = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "async_scheduling": True}
    with Server(model("kimi"), folder, env=env, max_num_batched_tokens=64, **options) as server:
        yield server


def test_a_prefill_fault_on_one_rank(server):
    server.plant(Fault("prefill", layer=1, rank=1, min_kv_len=20))
    assert server.complete(SHORT, logprobs=1)[0] == 200
    status, reply = server.complete(LONG, request_id="unlucky")
    assert (status, reply["choices"][0]["text"]) == (200, "!!!!")
    assert server.complete(SHORT, logprobs=1)[0] == 200
    wait_until(lambda: server.log.count("Next: nanprobe show") >= 2)

    incidents = cli_json("list", server.folder / "incidents")
    [incident] = [each for each in incidents if each["cause"] != "manual"]
    assert blame(incident) == ("attention.prefill", 1, "computed")
    assert incident["origin"]["rank"] == 1
    assert [(each["rank"], each["cause"]) for each in incident["victims"]] == [(0, "bad_input")]
    [request] = incident["batch"]["requests"]
    assert (request["kv_len"], request["id"][:12]) == (20, "cmpl-unlucky")
    assert incident["unwatched"] == []
    environment = incident["environment"]
    assert environment["architecture"] == "KimiK25ForConditionalGeneration"
    assert (environment["kv_cache_dtype"], environment["async_scheduling"]) == ("fp8", True)

    counted = 'nanprobe_incidents_total{cause="computed",rank="1"} 1.0'
    wait_until(lambda: counted in server.request("GET", "/metrics")[1], seconds=20)


def test_status_and_capture(server):
    folder = server.folder / "incidents"
    workers = cli_json("status", folder)["workers"]
    assert sorted((each["rank"], each["state"]) for each in workers) == [(0, "armed"), (1, "armed")]
    with traffic(lambda: server.complete(SHORT)):
        captures = cli_json("capture", folder, "--site", "attention.decode")["captures"]
    assert "agrees with the reference" in cli_json("replay", captures[0]["path"])["conclusion"]
