"""One server with everything at once, from a bad reply to the report, and to its shutdown."""

import json
import os
import re
import shutil
import signal
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from rig import Fault
from tests.engines.vllm.support.generated_code import probed_producers, traced_graphs
from tests.engines.vllm.support.harness import CHUNKED, LONG, SHORT
from tests.engines.vllm.support.serving import busy_folder, metrics, serve, wait_for_incidents
from tests.helpers import affected, blame, cli_json, run_cli, wait_until
from tests.tracer.models import traffic

CONFIGS = Path(__file__).parents[4] / "configs"
SECRET = "hf_" + "planted" * 4


@pytest.fixture(scope="module")
def production(model, tmp_path_factory):
    """Has had a fault in rank 1's decode kernel. `first` is the folder as it was after that."""
    folder = tmp_path_factory.mktemp("production")
    options = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}
    options |= {"mode": "full", "cache": folder / "cache", "env": {"PLANTED_TOKEN": SECRET}}
    with serve(model("kimi"), folder, **options) as server:
        server.plant(Fault("decode", layer=1, rank=1, min_kv_len=22))
        assert server.complete(SHORT, logprobs=1)[0] == 200
        _, reply = server.complete(LONG, max_tokens=16, request_id="unlucky")
        _, healthy = server.complete(SHORT, logprobs=1)
        wait_for_incidents(server, 2)
        server.plant()
        live, first = folder / "incidents", folder / "first"
        shutil.copytree(live, first, ignore=shutil.ignore_patterns("*.part"))
        names = {"server": server, "folder": folder, "live": live, "first": first}
        yield SimpleNamespace(**names, reply=reply, healthy=healthy)


def test_tensor_ranks_in_the_production_configuration(production):
    [incident] = cli_json("list", production.first)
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
    for folder in production.first.glob("*-step*"):
        host = "host a" if "rank0" in folder.name else "host b"
        shutil.copytree(folder, tmp_path / host / "nanprobe" / folder.name)
    lines = run_cli("show", tmp_path).stdout.splitlines()
    assert "in layer 1 on rank 1 at KV length 22" in lines[0]
    assert any(line.split()[:4] == ["spread", "to", "rank", "0"] for line in lines)


def test_no_probe_reads_inside_a_fusion_pattern(production):
    graphs = traced_graphs(production.folder / "cache")
    assert len(graphs) == 2
    for graph in graphs:
        assert "vllm.all_reduce" in graph
        output, given = probed_producers(graph)
        # The last GEMM before its all-reduce, and the result of the whole add-and-norm pattern.
        assert "linear(" in output
        assert "down_proj" in output
        assert "rms_norm" in given


def test_from_the_bad_reply_to_all_three_reports(production, tmp_path):
    def check(reply):
        (path := tmp_path / "reply.json").write_text(json.dumps(reply))
        return cli_json("check", path, "--incidents", production.first)

    verdict = check(production.healthy)
    assert (verdict["numerical"], verdict["incidents"]) == ("no", [])
    verdict = check(production.reply)
    [found] = verdict["incidents"]
    assert verdict["numerical"] == "yes"
    incident = cli_json("show", found["path"])
    assert affected(incident)[0].startswith(production.reply["id"])

    texts = []
    for name in ("report.md", "report.html", "report.zip"):
        assert run_cli("report", found["path"], "-o", tmp_path / name).exit_code == 0
    with zipfile.ZipFile(tmp_path / "report.zip") as bundle:
        texts += [bundle.read(name).decode("latin-1") for name in bundle.namelist()]
    pages = [(tmp_path / name).read_text() for name in ("report.md", "report.html")]
    for page in pages:
        assert incident["origin"]["site"] in page
        assert "KV length 22" in page
    for text in texts + pages:
        assert SECRET not in text
        assert str(production.folder) not in text
    again = cli_json("show", tmp_path / "report.zip")
    assert (again["id"], len(again["victims"])) == (incident["id"], 1)


def test_status_and_the_servers_own_metrics_agree(production):
    def settled():
        workers = cli_json("status", production.live)["workers"]
        is_counted = any(each["incidents"] for each in workers)
        return is_counted and all(each["steps"] for each in workers) and workers

    workers = sorted(wait_until(settled), key=lambda each: each["rank"])
    assert [(each["rank"], each["state"]) for each in workers] == [(0, "armed"), (1, "armed")]
    found = metrics(production.server)
    assert found["nanprobe_workers",] == 2
    assert found["nanprobe_incidents_total", "computed", "1"] == 1
    assert found["nanprobe_incidents_total", "computed", "0"] == 0
    assert found["nanprobe_incidents_total", "bad_input", "0"] == 0  # it is only a victim
    assert (found["nanprobe_state", "1", "armed"], found["nanprobe_state", "1", "blind"]) == (1, 0)
    assert found["nanprobe_sites", "0"] == workers[0]["sites"] > 6
    assert found["nanprobe_steps_total", "0"] >= workers[0]["steps"]
    assert 0 < found["nanprobe_disk_used_bytes", "0"] < found["nanprobe_disk_quota_bytes", "0"]

    rules = yaml.safe_load((CONFIGS / "alerts.yaml").read_text())["groups"][0]["rules"]
    used = {name for rule in rules for name in re.findall(r"nanprobe_\w+", rule["expr"])}
    assert used
    assert used - {name for name, *_ in found} == {"nanprobe_containing"}  # since that is off


def test_without_containment_a_poisoned_prefix_is_plain_to_see(production):
    server, live = production.server, production.live
    assert metrics(server)["nanprobe_poisoned", "0"] == 0  # one spoilt request is not that
    assert run_cli("status", live, "--check").exit_code == 0
    assert server.log.count("later requests that share these tokens as a prefix will fail") == 1

    count, shared = server.log.count("Next: nanprobe show"), CHUNKED[30:]
    server.plant(Fault("cache_write", layer=0, row=3, times=1))
    assert [server.complete(shared, logprobs=1)[0] for _ in range(2)] == [400, 400]
    wait_for_incidents(server, count + 4)
    wait_until(lambda: metrics(server)["nanprobe_poisoned", "0"])
    status = run_cli("status", live, "--check")
    assert (status.exit_code, "armed, poisoned" in status.stdout) == (1, True)
    assert "is reading poisoned KV blocks" in status.stderr
    assert "nanprobe: contain" not in server.log


def test_pause_and_resume_under_graph_replay(production):
    server, before = production.server, cli_json("list", production.live)
    assert cli_json("pause", production.live)["confirmed"] == 2
    server.plant(Fault("decode", layer=0))
    assert server.complete(SHORT, logprobs=1)[0] == 400
    assert metrics(server)["nanprobe_state", "0", "paused"] == 1

    assert cli_json("resume", production.live)["confirmed"] == 2
    server.plant(Fault("decode", layer=2))
    count = server.log.count("Next: nanprobe show")
    assert server.complete(SHORT, logprobs=1)[0] == 400
    server.plant()
    wait_for_incidents(server, count + 2)
    [new] = cli_json("list", production.live)[len(before) :]
    assert blame(new) == ("attention.decode", 2, "computed")


def test_capture_under_graph_replay(production):
    site = ("--site", "layers.2.*.decode")
    with traffic(lambda: production.server.complete(SHORT)):
        captures = cli_json("capture", production.live, *site)["captures"]
    assert sorted(each["rank"] for each in captures) == [0, 1]
    incident = cli_json("show", captures[0]["path"])
    assert blame(incident) == ("attention.decode", 2, "manual")
    assert incident["batch"]["graph_mode"] == "full"
    assert "agrees with the reference" in cli_json("replay", incident["path"])["conclusion"]


def test_at_sigterm_a_pending_incident_is_written_first(production):
    """This ends the server, so it comes last."""
    server, before = production.server, len(cli_json("list", production.live))
    server.plant(Fault("prefill", layer=0, rank=0))
    with busy_folder(production.live):
        assert server.complete(SHORT, max_tokens=1, logprobs=1)[0] == 400
        os.kill(server.pid, signal.SIGTERM)
        wait_until(lambda: "for an incident's files" in server.log, seconds=8)
        assert len(cli_json("list", production.live)) == before
    server.stop()
    [incident] = cli_json("list", production.live)[before:]
    assert blame(incident) == ("attention.prefill", 0, "computed")
    assert incident["snapshot"]["state"] == "complete"
    assert {each["state"] for each in cli_json("status", production.live, "--all")["workers"]} == {
        "stopped"
    }

    assert {each["state"] for each in cli_json("status", production.live, "--all")["workers"]} == {
        "stopped"
    }
