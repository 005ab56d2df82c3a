"""The rules that matter on a real GPU, against a device whose work finishes late."""

import threading
import time
from pathlib import Path

import pytest
import torch

from bench.sync_guard import SyncGuard
from nanprobe.device import gate
from nanprobe.incident.timeline import read_timeline
from rig import graphs
from tests.helpers import affected, blame, cli_json, wait_until
from tests.tracer.late_device import saved_input


def test_with_steps_in_flight_the_record_is_the_failing_steps(late):
    late.step(["a", "b"])
    late.step(["c", "a", "b"], {1: "a"})
    for names in (["d"], ["e", "f"], ["g"]):
        late.step(names)
    late.tracer.flush(0.05)
    assert cli_json("list", late.folder) == []  # the device has not got there yet

    [incident] = late.incidents()
    assert (incident["step"], blame(incident)) == (2, ("module", 1, "computed"))
    requests = incident["batch"]["requests"]
    assert [(each["id"], each["kv_len"]) for each in requests] == [(n, 102) for n in "cab"]
    assert affected(incident) == ["a"]
    assert saved_input(incident).unique().tolist() == [2]
    timeline = read_timeline(Path(incident["path"]) / "timeline.h5")
    assert timeline.steps["requests"].tolist() == [2, 3]
    assert timeline.activity["peak"][:, 0].tolist() == [1, 2]


def test_a_ledger_that_waits_for_the_bus_outlasts_the_next_steps(late):
    late.link.stalled, lengths = [], torch.tensor([7, 9], dtype=torch.int32)
    late.step(["a", "b"], {1: "b"}, kv_lens=lengths)
    late.run()
    late.step(["a", "c"], kv_lens=lengths.add_(1))
    late.run()
    for copy in late.link.stalled:
        copy()
    [incident] = late.incidents()
    assert (incident["step"], blame(incident)) == (1, ("module", 1, "computed"))
    assert [each["kv_len"] for each in incident["batch"]["requests"]] == [7, 9]


def test_faults_in_consecutive_steps_are_both_recorded(late):
    late.step(["a", "b"], {2: "a"})
    late.step(["c", "b"], {0: "b"})
    first, second = late.incidents()
    assert (first["step"], first["origin"]["layer"], affected(first)) == (1, 2, ["a"])
    assert (second["step"], second["origin"]["layer"], affected(second)) == (2, 0, ["b"])
    assert saved_input(first).unique().tolist() == [1]
    assert (second["snapshot"]["state"], second["cause"]) == ("none", "unknown")

    late.step(["d"], {0: "d"})  # once it recurs, that fault gets its snapshot
    assert blame(late.incidents()[2]) == ("module", 0, "computed")


def test_two_faults_in_one_step_are_told_apart(late):
    late.step(["a", "b", "c"], {0: "a", 2: "c"})
    found = [(each["origin"]["layer"], affected(each)) for each in late.incidents()]
    assert found == [(0, ["a"]), (2, ["c"])]


def test_a_fault_while_the_arena_drains_leaves_the_first_snapshot_whole(late):
    late.link.may_drain.clear()
    late.step(["a"], {1: "a"})
    late.run()
    assert late.link.draining.wait(60)
    [early] = cli_json("list", late.folder)  # the record does not wait for the snapshot
    assert (affected(early), early["snapshot"]["state"]) == (["a"], "pending")
    late.step(["b"], {0: "b"})
    late.run()
    late.link.may_drain.set()

    first, second = late.incidents()
    assert saved_input(first).unique().tolist() == [1]
    assert (affected(second), second["snapshot"]["state"]) == (["b"], "none")


def test_an_arena_drained_in_mid_step_does_not_go_to_a_victim(late):
    late.link.may_drain.clear()
    late.step(["a"], {2: "a"})
    late.step(["b"], {0: "b"})
    late.run(steps=1)
    assert late.link.draining.wait(60)
    for _ in range(5):  # as far as the second step's first probe
        late.link.stream.popleft()()
    late.link.may_drain.set()
    wait_until(lambda: late.tracer.incidents)
    second = late.incidents()[1]
    assert (second["origin"]["layer"], second["snapshot"]["state"]) == (0, "none")


def test_the_last_step_before_idleness_is_written_unasked(late):
    late.step(["a"], {1: "a"})
    late.run()
    [folder] = wait_until(lambda: late.tracer.incidents)
    assert cli_json("show", folder)["snapshot"]["state"] == "complete"


def test_a_dummy_forward_after_a_real_step_spends_nothing(late):
    late.step(["a", "b"])
    late.tracer.idle()
    late.forward({0: 0})
    late.step(["a", "b"], {2: "b"})
    [incident] = late.incidents()
    assert (blame(incident), incident["snapshot"]["state"]) == (
        ("module", 2, "computed"),
        "complete",
    )


def test_sleep_right_after_a_faulty_step_leaves_the_weights_out(late):
    late.step(["a"], {1: "a"})
    late.tracer.weights_will_change("sleep")
    late.weight.fill_(torch.nan)
    [incident] = late.incidents()
    assert (incident["cause"], incident["snapshot"]["state"]) == ("unknown", "partial")
    assert "weights are left out" in incident["snapshot"]["notes"][0]
    assert saved_input(incident).unique().tolist() == [1]


def test_sleep_waits_for_the_chunk_being_read(late):
    late.link.may_drain.clear()
    late.step(["a"], {1: "a"})
    late.run()
    assert late.link.draining.wait(60)
    sleeper = threading.Thread(target=late.tracer.weights_will_change, args=["sleep"])
    sleeper.start()
    sleeper.join(0.1)
    assert sleeper.is_alive()
    late.link.may_drain.set()
    sleeper.join()


def test_no_thread_touches_the_device_during_a_graph_capture(late, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (graphs.Graph,), {}))
    gate.watch_captures()
    late.step(["a"], {1: "a"})
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        late.link.touches.clear()
        device = threading.Thread(target=late.run)
        device.start()
        device.join()
        time.sleep(0.2)  # ten polls
        assert late.link.touches == []
    finally:
        graph.capture_end()
    wait_until(lambda: late.tracer.incidents)
    assert set(late.link.touches) == {"nanprobe-readback", "nanprobe-writer"}


def test_a_device_too_far_behind_costs_steps_and_says_so(late, caplog):
    late.step(["a"], {1: "a"})
    for _ in range(40):
        late.step(["b"])
    [incident] = late.incidents()
    assert saved_input(incident).unique().tolist() == [1]
    assert incident["unwatched"][0]["site"] == "some steps"
    assert caplog.text.count("fell too far behind") == 1


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, bool])
def test_the_sync_guard_notices_a_read(read):
    value = torch.ones(1)
    with SyncGuard(package=__file__) as guard:
        read(value)
        torch.zeros(1).copy_(value, non_blocking=True)
        torch.zeros(1).copy_(value)
    assert len(guard.syncs) == 2
