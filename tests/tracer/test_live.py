"""`status`, `pause`, `resume` and `capture`, against a tracer that is running."""

import dataclasses
import time
from pathlib import Path

import pytest
import torch

from nanprobe.cli import live
from nanprobe.incident.orders import capture_order
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.incident.timeline import read_timeline
from nanprobe.incident.workers import Worker, read_workers, write_worker
from tests.helpers import blame, cli_json, run_cli, wait_until
from tests.tracer.late_device import saved_input
from tests.tracer.models import Served, traffic


def refusal(*arguments):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def test_status_follows_a_worker(served):
    served.step()
    served.fail()
    served.fail()
    worker = served.worker(lambda worker: worker["repeats"])
    assert (worker["state"], worker["steps"], worker["sites"]) == ("armed", 3, 5)
    assert (worker["incidents"], worker["repeats"]) == ({"computed": 1}, 1)
    [incident] = served.incidents()
    assert incident["worker"] == worker["id"]
    on_disk = sum(each.stat().st_size for each in Path(incident["path"]).iterdir())
    served.worker(lambda worker: on_disk < worker["disk_bytes"] < on_disk + 100_000)
    row = run_cli("status", served.folder).stdout.splitlines()[1].split()
    assert row[1:8] == ["0", "armed", "standard", "3", "5", "1", "1"]


def test_status_tells_silent_and_stopped_workers_apart(tmp_path):
    now = int(time.time())
    worker = Worker("a" * 12, 0, "armed", now - 900, now - 300, server_id="\x1b[2J")
    write_worker(tmp_path, worker)
    write_worker(tmp_path, dataclasses.replace(worker, id="b" * 12, rank=1, state="stopped"))
    (tmp_path / ".workers" / "broken.json").write_text("{")
    states = [each["state"] for each in cli_json("status", tmp_path, "--all")["workers"]]
    assert states == ["silent", "stopped"]
    result = run_cli("status", tmp_path)
    assert "silent worker was killed" in result.stdout
    assert "stopped" not in result.stdout
    assert "\x1b" not in result.stdout
    assert "broken.json is not valid JSON" in result.stderr


def test_attach_leaves_nothing_behind(tmp_path):
    with Served(tmp_path) as served:
        served.worker()
    assert list(tmp_path.iterdir()) == []
    assert "No running worker" in run_cli("status", tmp_path).stdout


def test_nothing_is_seen_between_pause_and_resume(served):
    served.worker()
    assert cli_json("pause", served.folder) == {"paused": True, "workers": 1, "confirmed": 1}
    served.fail(layer=0)
    assert (served.incidents(), served.worker()["state"]) == ([], "paused")
    assert "nanprobe resume" in refusal("capture", served.folder)

    assert "1 of 1 workers confirmed that they are armed" in run_cli("resume", served.folder).stdout
    served.fail(layer=2)
    [incident] = served.incidents()
    assert (blame(incident), incident["step"]) == (("linear", 2, "computed"), 2)
    events = read_timeline(Path(incident["path"]) / "timeline.h5").events["name"]
    assert events.tolist() == ["start", "pause", "resume"]


def test_a_pause_holds_for_a_worker_that_starts_later(tmp_path, caplog):
    assert "Any that uses it will be paused" in run_cli("pause", tmp_path).stdout
    with Served(tmp_path) as served:
        served.worker(lambda worker: worker["state"] == "paused")
    assert "tracing is paused" in caplog.text


def test_capture_saves_the_next_call_of_that_site(served):
    served.worker()
    with traffic(served.step):
        result = run_cli("capture", served.folder, "--site", "layers.2")
    [incident] = served.incidents()
    assert (result.exit_code, result.stdout) == (0, incident["path"] + "\n")
    assert blame(incident) == ("linear", 2, "manual")
    assert not any(each["affected"] for each in incident["batch"]["requests"])
    folder = Path(incident["path"])
    snapshot = read_snapshot(folder / "snapshot.safetensors")
    assert (snapshot.bad_rows, snapshot.live_rows) == ([], 4)
    assert torch.equal(snapshot.tensors["output"].tensor, served.healthy)
    assert read_timeline(folder / "timeline.h5").steps["step"][-1] == incident["step"]
    assert cli_json("replay", folder)["reference"] == "finite"
    assert list((served.folder / ".orders").iterdir()) == []

    served.fail()
    served.incidents()
    assert cli_json("show", served.folder)["cause"] == "computed"  # though the capture is older


def test_capture_says_why_it_got_nothing(served, tmp_path, monkeypatch):
    served.worker()
    assert "had no traffic in 0.1 s" in refusal("capture", served.folder, "--timeout", 0.1)
    no_site = refusal("capture", served.folder, "--site", "layers.10")
    assert "no site that matches 'layers.10'" in no_site
    assert "Its sites include ModuleDict, layers." in no_site
    assert "No worker with the rank 3" in refusal("capture", served.folder, "--rank", 3)
    assert "No worker is running" in refusal("capture", tmp_path)
    assert "does not exist" in refusal("capture", tmp_path / "typo")
    with traffic(served.step):
        unused = ("--site", "unused", "--timeout", 0.5)
        assert "served requests, but no site" in refusal("capture", served.folder, *unused)
    served.step()
    assert served.incidents() == []  # each order was withdrawn

    monkeypatch.setattr(live, "ANSWER_SECONDS", 0.1)
    write_worker(tmp_path, Worker("a" * 12, 0, "armed", 0, int(time.time())))  # and then killed
    assert "did not answer" in refusal("capture", tmp_path)


def test_a_capture_that_waits_holds_up_no_other(served):
    with capture_order(served.folder, "unused", [served.worker()["id"]], 60), traffic(served.step):
        wait_until(lambda: read_workers(served.folder)[0][0].answers)
        [capture] = cli_json("capture", served.folder, "--site", "layers.1")["captures"]
    assert blame(cli_json("show", capture["path"])) == ("linear", 1, "manual")


def answer(late):
    return next((a.state for w in read_workers(late.folder)[0] for a in w.answers.values()), None)


@pytest.fixture
def ordered(late):
    [worker] = wait_until(lambda: read_workers(late.folder)[0])
    with capture_order(late.folder, "layers.0", [worker.id], 60):
        wait_until(lambda: answer(late))
        yield late


def test_steps_in_flight_do_not_overwrite_a_capture(ordered):
    for _ in range(4):
        ordered.step(["a"])
    [incident] = ordered.incidents()
    assert (incident["cause"], incident["step"]) == ("manual", 1)
    assert saved_input(incident).unique().tolist() == [1]


def test_a_hit_while_a_capture_is_read_wins_and_the_capture_comes_later(ordered):
    ordered.link.may_drain.clear()
    ordered.step(["a"])
    ordered.run()
    assert ordered.link.draining.wait(60)
    ordered.step(["a"], {2: "a"})
    ordered.run()
    ordered.link.may_drain.set()
    [hit] = ordered.incidents()
    assert (blame(hit), saved_input(hit).unique().tolist()) == (("module", 2, "computed"), [2])

    ordered.step(["b"])
    _, capture = ordered.incidents()
    assert (capture["cause"], saved_input(capture).unique().tolist()) == ("manual", [3])


def test_healthy_traffic_is_counted_by_shape(late):
    for names in (["a"], ["a", "b"], ["a", "b", "c"], [*"abcd"]):
        late.step(names)
    late.steps = 30  # so the KV length is now 131
    late.step(["a"])
    late.step(["a", "b"], {1: "a"})
    late.step(["b", "c", "d"], {1: "c"})
    [incident] = late.incidents()
    assert incident["exposure"] == {"decode": {"64": {"1": 1, "2": 5, "4": 4}, "128": {"1": 1}}}
    wait_until(lambda: read_workers(late.folder)[0][0].exposure == incident["exposure"])


def test_an_endless_request_id_does_not_swell_the_record(late):
    late.step([name := "cmpl-" + "x" * 10**6 + "-end"], {1: name})
    [request] = late.incidents()[0]["batch"]["requests"]
    assert (request["id"][:6], request["id"][-4:], len(request["id"])) == ("cmpl-x", "-end", 256)
