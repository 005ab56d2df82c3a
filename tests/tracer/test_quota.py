"""The folder stays within its quota, whoever shares it, and only lesser incidents make room."""

import errno
import fcntl
import glob
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.incident.timeline import read_timeline
from nanprobe.tracer.storage import folder, outbox
from tests.helpers import cli_json, run_cli, run_python, wait_until
from tests.tracer.storm import Bare, bytes_in

MIB = 1 << 20
QUOTA = 4700 << 10  # room for three snapshots of 1 MiB
LARGE = {"width": MIB // 4, "disk_quota": QUOTA}


def with_snapshots(folder):
    incidents = cli_json("list", folder)
    for each in incidents:
        is_there = (Path(each["path"]) / "snapshot.safetensors").exists()
        assert is_there == (each["snapshot"]["state"] == "complete")
    return [each["origin"]["layer"] for each in incidents if each["snapshot"]["state"] != "none"]


def test_later_snapshots_give_way_and_the_first_never_does(tmp_path):
    with Bare(tmp_path, **LARGE) as worker:
        for site in (0, 1, 2, 3, 4, 1):
            worker.fail(site)
            assert bytes_in(tmp_path) <= QUOTA
    assert with_snapshots(tmp_path) == [0, 3, 4]
    evicted = cli_json("list", tmp_path)[1]
    assert "removed to keep the folder within disk_quota" in evicted["snapshot"]["notes"][0]
    assert evicted["repeats"]["count"] == 1

    for site in (5, 6, 7):  # a crash loop
        with Bare(tmp_path, **LARGE) as worker:
            worker.fail(site)
            worker.fail(site - 4)
        assert bytes_in(tmp_path) <= QUOTA
    assert with_snapshots(tmp_path) == [0, 6, 7]


def test_a_folder_full_of_firsts_still_takes_the_record_and_says_so(tmp_path, caplog):
    for site in range(4):
        with Bare(tmp_path, backend=f"Kernel{site}", **LARGE) as worker:
            worker.fail(site)
            worker.fail(site)
    assert with_snapshots(tmp_path) == [0, 1, 2]
    last = cli_json("list", tmp_path)[3]
    assert (last["cause"], last["repeats"]["count"]) == ("computed", 1)
    assert caplog.text.count("It has no snapshot: the folder is at its disk_quota") == 1


def test_when_records_fill_the_quota_a_new_kind_still_gets_in(tmp_path, caplog):
    with Bare(tmp_path, sites=30, disk_quota=MIB) as worker:
        for site in [*range(30), 29]:
            worker.fail(site)
    before = cli_json("list", tmp_path)
    assert 5 < len(before) < 30
    assert caplog.text.count("It is only counted") == 30 - len(before)
    with Bare(tmp_path, backend="Another", disk_quota=MIB) as worker:
        worker.fail(0)
    first, *_, last = cli_json("list", tmp_path)
    assert (first["id"], last["origin"]["backend"]) == (before[0]["id"], "Another")
    assert bytes_in(tmp_path) <= MIB


def test_only_nanprobes_own_files_are_counted_or_removed(tmp_path):
    shared, outside = tmp_path / "shared", tmp_path / "outside"
    with Bare(outside, **LARGE) as worker:
        worker.fail(0)
        worker.fail(1)
    linked = worker.tracer.incidents[1]
    with Bare(shared, **LARGE) as worker:
        for site in range(3):
            worker.fail(site)
        _, renamed, annotated = worker.tracer.incidents
        renamed.rename(shared / "keep this")
        (annotated / "notes.txt").write_text("mine")
        (annotated / ".notes.txt.part").write_text("mine")
        (shared / "model.bin").write_bytes(bytes(6 * MIB))
        (shared / linked.name).symlink_to(linked)
        for site in range(3, 8):
            worker.fail(site)
    folder.sweep(shared)
    assert not (annotated / "snapshot.safetensors").exists()
    for kept in (annotated / "notes.txt", annotated / ".notes.txt.part", shared / "model.bin"):
        assert kept.exists()
    for kept in (shared / "keep this", linked, worker.tracer.incidents[-1]):
        assert (kept / "snapshot.safetensors").exists()


def test_two_servers_of_eight_ranks_share_one_folder(tmp_path):
    settings = {"width": MIB // 4, "disk_quota": 12 * MIB}
    workers = [Bare(tmp_path, n % 8, server_id=f"s{n // 8}", **settings) for n in range(16)]
    workers[0].fail(0)

    def serve(worker):
        with worker:
            worker.fail(1)
            worker.fail(2)

    threads = [threading.Thread(target=serve, args=[worker]) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert bytes_in(tmp_path) <= 12 * MIB
    assert len(list(tmp_path.glob("*/incident.json"))) == 33
    assert (workers[0].tracer.incidents[0] / "snapshot.safetensors").exists()
    assert run_cli("list", tmp_path).stderr == ""
    found = cli_json("status", tmp_path, "--all")["workers"]
    assert len({(each["server_id"], each["rank"]) for each in found}) == 16


def test_a_sweep_leaves_what_a_live_worker_is_writing(tmp_path):
    incident = tmp_path / "20260101T000000Z-step1-rank0-abcdef"
    with folder.reservation(incident, MIB):
        (part := incident / ".snapshot.safetensors.part").touch()
        folder.sweep(tmp_path)
        assert part.exists()
        assert folder.stored_incidents(tmp_path)[0].size > MIB
    folder.sweep(tmp_path)
    assert not incident.exists()


@pytest.mark.parametrize("lack", ["no locks", "another host's lock"])
def test_where_a_lock_proves_nothing_a_sweep_goes_by_age(tmp_path, monkeypatch, lack):
    def flock(*_):
        if lack == "no locks":
            raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    incident = tmp_path / "20260101T000000Z-step1-rank0-abcdef"
    with folder.reservation(incident, MIB):
        (part := incident / ".snapshot.safetensors.part").touch()
        if lack != "no locks":
            monkeypatch.setattr(folder, "host_id", lambda: "elsewhere")
        folder.sweep(tmp_path)
        assert part.exists()
        for path in incident.iterdir():
            os.utime(path, (0, 0))
        folder.sweep(tmp_path)
        assert not part.exists()


def test_a_fault_that_was_only_counted_is_written_once_there_is_room(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "_DROPPED_SECONDS", 0)
    with Bare(tmp_path, sites=20, disk_quota=MIB) as worker:
        for site in range(20):
            worker.fail(site)
        assert 19 not in [each["origin"]["layer"] for each in cli_json("list", tmp_path)]
        for incident in worker.tracer.incidents:
            shutil.rmtree(incident)
        worker.fail(19)
    assert with_snapshots(tmp_path) == [19]


# Each child is killed at the next of the calls to the system that the writer makes.
KILLED = """
import itertools, os, signal, sys, threading
from pathlib import Path
from tests.tracer.storm import Bare

def serve(folder, fatal):
    calls = itertools.count()
    def count(frame, event, function):
        is_ours = "h5py" not in frame.f_code.co_filename
        is_change = event == "c_return" and function.__name__ in CHANGES and is_ours
        if is_change and next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
    worker = Bare(folder, width=1000)
    worker.tracer.background.writer.do(lambda: sys.setprofile(count))
    worker.fail(0)

CHANGES = ("mkdir", "open", "write", "fsync", "replace", "unlink")
for fatal in itertools.count():
    if not (child := os.fork()):
        serve(Path(sys.argv[1]) / str(fatal), fatal)
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    if status >= 0:
        break
"""


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_whole_files_and_the_next_start_cleans_up(tmp_path):
    result = run_python(KILLED, tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    *killed, last = map(int, result.stdout.split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0), result.stderr
    for path in tmp_path.glob("*/*/snapshot.safetensors"):
        assert read_snapshot(path).bad_rows == [0]
    for path in tmp_path.glob("*/*/timeline.h5"):
        assert read_timeline(path).steps["step"].tolist() == [1]
    listing = run_cli("list", tmp_path)
    assert (listing.exit_code, listing.stderr) == (0, "")
    left = {path.name for path in tmp_path.glob("*/*-step*/.*")}
    assert {".incident.json.part", ".timeline.h5.part", ".snapshot.safetensors.part"} < left

    for run in tmp_path.iterdir():
        with Bare(run):
            # Path.glob would raise if a folder went while it looked.
            wait_until(lambda run=run: not glob.glob("*-step*/.*", root_dir=run))  # noqa: PTH207
    assert all((each.parent / "incident.json").exists() for each in tmp_path.glob("*/*-step*/*"))
