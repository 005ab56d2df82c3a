"""Long runs: a storm stays within its budgets, and healthy steps leave nothing behind."""

import gc
import logging
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from nanprobe.incident.record import cells
from nanprobe.incident.workers import read_workers
from tests.helpers import cli_json
from tests.tracer.storm import Bare, bytes_in

MIB = 1 << 20


@pytest.mark.slow
def test_a_storm_of_100_000_bad_steps(tmp_path, caplog):
    caplog.set_level(logging.INFO, "nanprobe")
    with Bare(tmp_path, width=2048, sites=122, disk_quota=4 * MIB, snapshot_interval=10) as worker:
        for step in range(100_000):
            worker.step(step * 7 % 122, worker.bad)
    assert cli_json("status", tmp_path, "--all")["workers"][0]["disk_bytes"] > 3 * MIB
    assert bytes_in(tmp_path) <= 4 * MIB
    first = cli_json("list", tmp_path)[0]
    assert (first["step"], first["cause"], first["snapshot"]["state"]) == (
        1,
        "computed",
        "complete",
    )
    assert (Path(first["path"]) / "snapshot.safetensors").exists()
    [heartbeat] = read_workers(tmp_path)[0]
    assert heartbeat.repeats + sum(heartbeat.incidents.values()) == 100_000
    assert first["id"] in caplog.records[0].getMessage()
    assert len(caplog.records) < 80


@pytest.mark.slow
def test_a_million_healthy_steps_leave_nothing_behind(tmp_path):
    process = psutil.Process()

    def serve(steps):
        for step in range(steps):
            worker.step(None if step % 50 else step // 50 % 8, worker.good)
        worker.tracer.flush(60)
        gc.collect()
        # A heartbeat may be open, and its thread needs a turn to close it.
        handles = min(time.sleep(0.02) or process.num_fds() for _ in range(20))
        return (
            process.memory_info().rss,
            sys.getallocatedblocks(),
            handles,
            threading.active_count(),
        )

    with Bare(tmp_path, timeline_steps=256) as worker:
        memory, objects, *counts = serve(20_000)
        later_memory, later_objects, *later_counts = serve(1_000_000)
    assert later_counts == counts
    assert later_memory - memory < 4 * MIB  # four bytes a step would show
    assert later_objects - objects < 5000
    [heartbeat] = read_workers(tmp_path)[0]
    assert sum(cell.served for cell in cells(heartbeat.exposure)) == heartbeat.steps == 1_020_000
    assert cli_json("list", tmp_path) == []


@pytest.mark.parametrize("start", [2**31 - 2, 2**32 - 2, 2**44])
def test_counters_do_not_wrap(tmp_path, start):
    with Bare(tmp_path) as worker:
        worker.tracer._steps = worker.tracer.background.arming._armed = start
        for site in range(3):
            worker.fail(site)
    found = [(each["step"], each["snapshot"]["state"]) for each in cli_json("list", tmp_path)]
    assert found == [(start + n, "complete") for n in (1, 2, 3)]
