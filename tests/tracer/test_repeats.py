"""Storms are counted, snapshots are rationed, and silence is noticed."""

import shutil
import stat
from pathlib import Path

import pytest
import torch

from nanprobe.device import ops
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import SelfTestError, self_test
from nanprobe.tracer.arming import Arming
from tests.helpers import affected, blame


def fail(late, name, layer=1):
    late.step([name, "healthy"], {layer: name})
    return late.incidents()


def test_repeats_are_counted_under_the_first_and_hide_no_other_fault(late, caplog):
    for number in range(40):
        fail(late, f"r{number}")
    first, other = fail(late, "other", layer=2)
    assert (affected(first), first["repeats"]["count"]) == (["r0"], 39)
    assert [each["requests"][0]["id"] for each in first["repeats"]["recent"]][-2:] == ["r38", "r39"]
    assert (blame(other), other["snapshot"]["state"]) == (("module", 2, "computed"), "complete")
    assert 0 < first["repeats"]["unexamined"] < 39
    assert len(caplog.records) == 4  # two incidents, and repeats 1 and 10


def test_another_cause_at_the_same_site_is_another_incident(late):
    fail(late, "a")
    fail(late, "a again")
    late.weight[3, 3] = torch.inf
    assert [each["cause"] for each in fail(late, "b")] == ["computed", "bad_weight"]


def test_after_the_folder_is_cleared_a_repeat_is_written_in_full(late):
    shutil.rmtree(fail(late, "a")[0]["path"])
    [incident] = fail(late, "b")
    assert (affected(incident), incident["snapshot"]["state"]) == (["b"], "complete")


def test_a_poisoned_request_spends_nothing_and_hides_nothing(late):
    late.sites[1].expects_poison = True
    fail(late, "poisoned", layer=0)
    late.step(["poisoned", "b"], {1: "poisoned", 2: "b"})
    first, second = late.incidents()
    assert first["repeats"]["count"] == 0
    assert (blame(second), affected(second)) == (("module", 2, "computed"), ["b"])


def test_an_incident_is_private_to_its_owner(late):
    fail(late, "a")
    [folder] = late.tracer.incidents
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    files = dict.fromkeys(["incident.json", "snapshot.safetensors", "timeline.h5"], 0o600)
    assert modes == {folder.name: 0o700, **files}


@pytest.mark.parametrize("late", [{"timeline_steps": 3}], indirect=True)
def test_the_timeline_keeps_the_last_steps(late):
    from nanprobe.incident.timeline import read_timeline

    for _ in range(6):
        late.step(["a"])
    timeline = read_timeline(Path(fail(late, "a")[0]["path"], "timeline.h5"))
    assert timeline.steps["step"].tolist() == [5, 6, 7]


def test_a_probe_that_stops_running_is_logged_once_and_listed(late, caplog):
    late.step(["a"])
    late.step(["a"], skip=[0])
    late.step(["a"], skip=[0])
    [incident] = fail(late, "a")
    assert incident["unwatched"] == [
        {"site": "layers.0", "reason": "its probe did not run in step 2"}
    ]
    assert caplog.text.count("not watching layers.0") == 1


def test_snapshots_come_in_a_burst_and_then_at_the_interval():
    arming, times, generation = Arming(interval=10), [], 0
    for now in range(45):
        if (armed := arming.generation(now)) > generation:
            generation = armed
            times.append(now)
            arming.drained(generation)
    assert times == [0, 1, 2, 3, 4, 5, 6, 7, 11, 21, 31, 41]


def test_a_noisy_site_is_muted_for_ever_longer_until_it_falls_quiet():
    arming = Arming(interval=0)

    def muted_seconds(now):
        arming.drained(1, 4, is_repeat=True)
        if not list(arming.mute_changes(now)):
            return 0
        return next(wait for wait in range(99) if list(arming.mute_changes(now + wait)))

    assert [muted_seconds(70 * n) for n in range(11)] == [0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert muted_seconds(1000) == 0


def test_many_scattered_poisoned_requests_leave_the_arena_to_a_new_fault(late):
    names = [f"r{number}" for number in range(24)]
    late.sites[0].expects_poison = True
    late.step(names, {0: names[::2]})
    late.incidents()
    late.step(names, {0: names[::2], 2: "r5"})
    _, new = late.incidents()
    assert (affected(new), new["cause"], new["snapshot"]["state"]) == (
        ["r5"],
        "computed",
        "complete",
    )


def test_the_self_test_fails_when_the_compiler_drops_the_probe(monkeypatch):
    link = HostLink(torch.device("cpu"))
    self_test(link, "auto")
    monkeypatch.setattr(ops, "probe", lambda *_: None)
    with pytest.raises(SelfTestError, match="planted NaN"):
        self_test(link, "auto")


def test_a_late_report_of_an_old_drain_does_not_jam_the_arena():
    arming = Arming(interval=0)
    arming.drained(1)
    assert arming.generation(0) == 2
    arming.drained(2)
    arming.drained(1)
    assert arming.generation(0) == 3


@pytest.mark.parametrize("late", [{"snapshot_interval": 1000}], indirect=True)
def test_repeats_cannot_spend_the_snapshot_of_a_new_site(late, monkeypatch):
    monkeypatch.setattr(
        "nanprobe.tracer.arming._FREE_REPEATS", 99
    )  # as for repeats that are far apart
    for number in range(20):
        fail(late, f"r{number}")
    first, new = fail(late, "new", layer=2)
    assert first["repeats"]["unexamined"] == 19 - 8
    assert (blame(new), new["snapshot"]["state"]) == (("module", 2, "computed"), "complete")
