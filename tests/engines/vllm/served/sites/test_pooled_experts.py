"""Two data-parallel replicas with four experts each, under graphs. Each computes for both."""

import json
from types import SimpleNamespace

import pytest

from rig import Fault
from tests.engines.vllm.support.experts import kept_experts
from tests.engines.vllm.support.harness import LONG, SHORT, snapshot_of
from tests.engines.vllm.support.serving import metrics, serve, wait_for_incidents
from tests.helpers import affected, blame, cli_json, wait_until
from tests.replay import offline


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "mode": "breakable"}
    with serve(model("nvfp4"), folder, {"NANPROBE_SNAPSHOT_INTERVAL": "0"}, **options) as server:
        yield SimpleNamespace(server=server, folder=folder / "incidents")


def fail(served, fault, lines, **body):
    """Serve one request on replica 0, and return the reply and the new incidents."""
    server, before = served.server, len(cli_json("list", served.folder))
    count = server.log.count("Next: nanprobe show")
    server.plant(fault)
    _, reply = server.complete(LONG, dp_rank=0, **body)
    wait_for_incidents(server, count + lines)
    server.plant()
    return reply, cli_json("list", served.folder)[before:]


def test_rows_that_arrive_bad_or_as_padding_are_no_fault_of_the_experts(served):
    for replica in (0, 1):
        served.server.plant(Fault("decode", dp_rank=1 - replica, rows="all", witness=True))
        assert served.server.complete(SHORT, dp_rank=replica, logprobs=1)[0] == 200
        assert served.server.witnesses()  # the idle replica sent rows of NaN
    _, [incident] = fail(served, Fault("prefill", layer=1, dp_rank=0), lines=1)
    assert (blame(incident), incident["victims"]) == (("attention.prefill", 1, "computed"), [])
    assert incident["unwatched"] == []


def test_an_idle_replicas_experts_are_named_and_replayed(served, tmp_path):
    fault = Fault("moe", layer=1, dp_rank=1, rows="all")
    reply, [incident] = fail(served, fault, lines=2, max_tokens=1)
    assert (blame(incident), incident["origin"]["rank"]) == (("moe", 1, "computed"), 1)
    assert [(each["rank"], each["cause"]) for each in incident["victims"]] == [(0, "bad_input")]
    assert cli_json("show", incident["victims"][0]["path"])["id"] == incident["id"]
    assert set() < kept_experts(snapshot_of(incident)) <= {4, 5, 6, 7}
    assert offline.kernel_agrees(incident["path"])
    assert offline.replay(incident["path"], Fault("moe", rows="all"))["native"] == "reproduced"
    cli_json("report", incident["path"], "--no-replay", "-o", tmp_path / "page.html")

    (path := tmp_path / "reply.json").write_text(json.dumps(reply))
    found = cli_json("check", path, "--incidents", served.folder)["incidents"]
    assert [each["id"] for each in found] == [incident["id"]]
    wait_until(lambda: metrics(served.server)["nanprobe_incidents_total", "computed", "1"] == 1)
    assert metrics(served.server)["nanprobe_incidents_total", "bad_input", "0"] == 0


def test_a_replicas_own_experts_make_one_incident_with_its_request(served):
    reply, [incident] = fail(served, Fault("moe", layer=2, dp_rank=0, times=1), 1, max_tokens=1)
    assert (blame(incident), incident["origin"]["rank"]) == (("moe", 2, "computed"), 0)
    assert [name.startswith(reply["id"]) for name in affected(incident)] == [True]
    assert (incident["victims"], incident["snapshot"]["state"]) == ([], "complete")
    assert set() < kept_experts(snapshot_of(incident)) <= {0, 1, 2, 3}
