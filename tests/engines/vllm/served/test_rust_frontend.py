"""vLLM's Rust frontend, which serves HTTP from a process that loads no Python plugin."""

import json
from types import SimpleNamespace

import pytest

from rig import Fault
from tests.cli.test_prometheus import samples
from tests.engines.vllm.support.harness import LONG, SHORT
from tests.engines.vllm.support.serving import metrics, serve, wait_for_incidents
from tests.helpers import affected, blame, cli_json, wait_until


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """Has had one fault, which hit `bad` and spared `healthy`."""
    folder = tmp_path_factory.mktemp("rust")
    env = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with serve(model("moe"), folder, env) as server:
        assert "Launching Rust frontend" in server.log
        server.plant(Fault("prefill", layer=1, min_kv_len=20))
        healthy, bad = (server.complete(prompt, logprobs=1) for prompt in (SHORT, LONG))
        wait_for_incidents(server, 1)
        yield SimpleNamespace(server=server, folder=folder / "incidents", healthy=healthy, bad=bad)


def check(served, reply, folder):
    (path := folder / "reply.json").write_text(json.dumps(reply))
    return cli_json("check", path, "--incidents", served.folder)


def test_check_leads_from_its_reply_to_the_incident(served, tmp_path):
    status, reply = served.bad
    [choice] = reply["choices"]
    assert (status, choice["text"]) == (200, "!!!!")
    assert choice["logprobs"]["token_logprobs"] == [-9999] * 4

    verdict = check(served, reply, tmp_path)
    assert verdict["numerical"] == "yes"
    assert {"exclamation_run", "clamped_logprobs"} <= {each["name"] for each in verdict["symptoms"]}
    [found] = verdict["incidents"]
    incident = cli_json("show", found["path"])
    assert blame(incident) == ("attention.prefill", 1, "computed")
    [request] = affected(incident)
    assert request.startswith(reply["id"])


def test_a_healthy_reply_leads_nowhere(served, tmp_path):
    verdict = check(served, served.healthy[1], tmp_path)
    assert (verdict["numerical"], verdict["incidents"]) == ("no", [])


def test_status_prints_the_metrics_that_it_does_not_serve(served):
    def nonzero():
        found = samples(served.folder)
        return {(x.name, x.labels.get("state") or x.labels.get("cause")) for x in found if x.value}

    assert metrics(served.server) == {}
    wait_until(lambda: ("nanprobe_incidents_total", "computed") in nonzero())
    assert {name for _, name in nonzero()} == {None, "armed", "computed"}
