"""`nanprobe status --check`. test_production.py has it with a server that is poisoned."""

import time

import pytest

from nanprobe.incident.workers import Worker, write_marker
from tests.cli.test_prometheus import beat, samples
from tests.helpers import run_cli


def check(folder):
    result = run_cli("status", folder, "--check")
    return result.exit_code, result.stderr.strip()


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({}, ""),
        ({"state": "paused"}, ""),
        ({"state": "blind"}, "rank 1 is blind"),
        ({"poisoned": True}, "rank 1 is reading poisoned KV blocks"),
        # As a killed or stopped server leaves them on a volume.
        ({"state": "blind", "poisoned": True, "silence": 600}, ""),
        ({"state": "stopped", "poisoned": True}, ""),
    ],
)
def test_one_running_worker_is_enough_to_fail_it(tmp_path, second, problem):
    beat(tmp_path, "1")
    beat(tmp_path, "2", rank=1, **second)
    assert check(tmp_path) == ((1, f"Not ready: {problem}.") if problem else (0, ""))
    poisoned = [each.value for each in samples(tmp_path) if each.name == "nanprobe_poisoned"]
    assert sum(poisoned) == ("poisoned" in problem)


def test_a_full_disk_hides_no_poison(tmp_path):
    beat(tmp_path, "a" * 12, silence=5)
    now = int(time.time())
    write_marker(tmp_path, Worker("a" * 12, 0, "armed", now, now, server_id="a", poisoned=True))
    assert check(tmp_path) == (1, "Not ready: rank 0 is reading poisoned KV blocks.")


def test_the_wrong_folder_does_not_pass(tmp_path):
    assert check(tmp_path) == (1, "Not ready: no worker is running.")


def test_with_a_server_id_other_servers_do_not_count(tmp_path, monkeypatch):
    beat(tmp_path, "1", "a")
    beat(tmp_path, "2", "b", poisoned=True)
    results = []
    for name in "abc":
        monkeypatch.setenv("NANPROBE_SERVER_ID", name)
        results.append(check(tmp_path)[0])
    assert results == [0, 1, 1]
