"""Whatever breaks around the tracer, the model's results stay, and so does the first incident."""

import contextlib
import ctypes
import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

import nanprobe
from nanprobe.incident.workers import read_workers
from nanprobe.tracer import threads
from tests.helpers import blame, cli_json, run_cli, wait_until
from tests.tracer.models import Served, traffic

FILES = ["incident.json", "snapshot.safetensors", "timeline.h5"]


def lines(caplog, text):
    return [each.getMessage() for each in caplog.records if text in each.getMessage()]


def is_whole(incident):
    names = sorted(each.name for each in Path(incident["path"]).iterdir())
    return (names, incident["snapshot"]["state"]) == (FILES, "complete")


@contextlib.contextmanager
def disk_that(does):
    """Every file that nanprobe writes ends in a rename."""
    replace = os.replace
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: does() or replace(*paths))
        yield


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_an_incident_waits_for_a_disk_that_fails(served, caplog, code):
    def fail():
        raise OSError(code, os.strerror(code))

    served.worker()
    with disk_that(fail):
        for layer in (1, 1, 1, 2):
            served.fail(layer)
        assert served.incidents() == []
        assert torch.equal(served.step(), served.healthy)
        wait_until(lambda: lines(caplog, "Serving goes on"))
        first, _ = lines(caplog, "so it is tried again")
        assert first.startswith("nanprobe: layers.1 (Linear) produced NaN")
        assert os.strerror(code) in first
    first, second = served.incidents()
    assert (blame(first), first["repeats"]["count"]) == (("linear", 1, "computed"), 2)
    assert is_whole(first)
    assert "the disk could not take it" in second["snapshot"]["notes"][0]
    served.fail(layer=2)  # now that the disk is back, that fault gets its snapshot
    assert is_whole(served.incidents()[2])
    assert len(lines(caplog, "Serving goes on")) == 1
    assert not any(each.exc_info for each in caplog.records)


def test_a_snapshot_is_not_begun_on_a_disk_that_is_nearly_full(served, monkeypatch):
    with monkeypatch.context() as patch:
        nearly_full = shutil.disk_usage("/")._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        served.fail()
        [early] = served.incidents()
        assert (early["cause"], early["snapshot"]["state"]) == ("computed", "pending")
        assert served.worker(lambda worker: worker["unwritten"])["unwritten"] == 1
    assert is_whole(served.incidents()[0])


def test_a_snapshot_that_never_fits_holds_up_nothing_else(tmp_path, monkeypatch):
    with Served(tmp_path) as served:
        served.fail(layer=0)
        served.incidents()
        nearly_full = shutil.disk_usage("/")._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        served.worker()
        with traffic(served.step):
            assert "could not write" in run_cli("capture", tmp_path).stderr
        for layer in (1, 0, 0):
            served.fail(layer)
        first, _, second = served.incidents()
        assert (first["repeats"]["count"], second["snapshot"]["state"]) == (2, "pending")
    assert "the disk could not take it" in cli_json("show", second["path"])["snapshot"]["notes"][0]


def test_a_folder_that_is_removed_comes_back(served):
    served.worker()
    served.folder.rename(served.folder.with_name("gone"))
    served.fail()
    assert is_whole(served.incidents()[0])
    assert served.worker()["state"] == "armed"


def test_a_hung_disk_holds_up_no_step_and_loses_no_count(late, caplog, monkeypatch):
    monkeypatch.setattr(threads, "_HUNG_SECONDS", 0.2)
    answers = threading.Event()
    with disk_that(lambda: not answers.wait(60)):
        for number in range(300):
            late.step([f"r{number}"], {1: f"r{number}"})
            late.run()
        wait_until(lambda: lines(caplog, "has not answered"))
        assert late.tracer.background.writer._work.qsize() < 100
        answers.set()
    [incident] = late.incidents()
    assert (incident["step"], incident["repeats"]["count"]) == (1, 299)
    assert is_whole(incident)
    assert len(lines(caplog, "has not answered")) == 1


@pytest.mark.parametrize("name", ["writer", "readback", "monitor"])
def test_a_thread_that_dies_starts_again(served, caplog, monkeypatch, name):
    monkeypatch.setattr(threads, "_REVIVAL_SECONDS", 0)
    served.worker()
    thread = getattr(served.tracer.background, name, None) or served.tracer.background._monitor
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread._thread.ident), ctypes.py_object(SystemExit)
    )
    [line] = wait_until(lambda: lines(caplog, "starts again"))
    assert f"the {name} thread" in line
    served.fail()
    assert torch.equal(served.step(), served.healthy)
    assert is_whole(served.incidents()[0])
    served.worker(lambda worker: worker["incidents"])
    assert thread._thread.is_alive()


def test_on_a_dead_device_the_record_and_timeline_are_still_written(late, caplog, monkeypatch):
    def dead(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    late.tracer.background.is_ready = True
    with late.tracer._readback._polling:  # the host has not looked since the bad step finished
        late.step(["a"], {1: "a"})
        late.step(["b"], {0: "b"})
        late.run(steps=1)
        late.link.stream.clear()
        for method in ("has_arrived", "_fetch", "send"):
            monkeypatch.setattr(late.link, method, dead)
    [incident] = late.incidents()
    assert (incident["origin"]["layer"], incident["snapshot"]["state"]) == (1, "none")
    assert (Path(incident["path"]) / "timeline.h5").exists()
    assert len(lines(caplog, "the device failed")) == 1
    wait_until(lambda: [each.state for each in read_workers(late.folder)[0]] == ["blind"])


def test_on_a_device_that_hangs_they_are_written_before_it_is_asked(late):
    late.link.may_drain.clear()
    late.step(["a"], {1: "a"})
    late.run()
    assert late.link.draining.wait(60)
    [incident] = cli_json("list", late.folder)
    assert sorted(each.name for each in Path(incident["path"]).iterdir()) == FILES[::2]


def test_a_step_that_goes_unread_does_not_keep_the_arena(late):
    late.step(["a"])
    late.forward({0: 0})  # as when the wrapper that begins a step has raised
    late.step(["b"])
    assert late.incidents() == []
    late.step(["c"], {1: "c"})
    assert is_whole(late.incidents()[0])


def test_an_arena_that_cannot_be_allocated_is_named(tmp_path, monkeypatch):
    served, empty = Served(tmp_path), torch.empty

    def scarce(size, **options):
        if isinstance(size, int) and size > 1 << 24:
            raise torch.OutOfMemoryError("Tried to allocate 256.00 MiB.\nSee the documentation")
        return empty(size, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    with pytest.raises(nanprobe.NanprobeError, match="arena of 256 MiB cannot be allocated"):
        nanprobe.attach(served.model, tmp_path)
    assert torch.equal(served.step(), served.healthy)
    assert not any(thread.name.startswith("nanprobe") for thread in threading.enumerate())


def test_a_worker_that_starts_on_a_full_disk_is_seen_and_obeys(tmp_path):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def workers():
        return [
            (each["state"], each["can_write"]) for each in cli_json("status", tmp_path)["workers"]
        ]

    with contextlib.ExitStack() as stack:
        with disk_that(full):
            stack.enter_context(Served(tmp_path)).step()
            wait_until(lambda: workers() == [("armed", False)])
            assert "The disk is full" in run_cli("status", tmp_path).stdout
            assert cli_json("pause", tmp_path)["confirmed"] == 1
        wait_until(lambda: workers() == [("paused", True)] and not list(tmp_path.glob("*/*.full")))
