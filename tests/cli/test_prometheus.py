"""`nanprobe status --prometheus`. test_rust_frontend.py has it with a real server."""

import re
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from nanprobe.incident.workers import AuditFigures, Worker, worker_path, write_worker
from tests.helpers import run_cli, run_python

ALERTS = Path(__file__).parents[2] / "configs" / "alerts.yaml"


def beat(folder, name, server="a", rank=0, state="armed", *, age=900, silence=0, **figures):
    now = int(time.time())
    worker = Worker(name, rank, state, now - age, now - silence, server_id=server, **figures)
    write_worker(folder, worker)


def samples(folder):
    result = run_cli("status", folder, "--prometheus")
    assert result.exit_code == 0, result.output
    families = text_string_to_metric_families(result.stdout)
    found = [sample for family in families for sample in family.samples]
    assert len({(each.name, *sorted(each.labels.items())) for each in found}) == len(found)
    return found


def steps(folder):
    found = (each for each in samples(folder) if each.name == "nanprobe_steps_total")
    return {(each.labels["server"], each.labels["rank"]): each.value for each in found}


def states(folder):
    found = (each for each in samples(folder) if each.name == "nanprobe_state" and each.value)
    return {(each.labels["server"], each.labels["rank"]): each.labels["state"] for each in found}


def test_servers_that_share_a_folder_are_told_apart(tmp_path):
    beat(tmp_path, "1", "a", 0, steps=1)
    beat(tmp_path, "2", "a", 1, steps=2)
    beat(tmp_path, "3", "b", 0, steps=3)
    beat(tmp_path, "4", "", 0, steps=4)  # these two are under `attach`
    beat(tmp_path, "5", "", 0, steps=5)
    expected = {("a", "0"): 1, ("a", "1"): 2, ("b", "0"): 3, ("4", "0"): 4, ("5", "0"): 5}
    assert steps(tmp_path) == expected
    assert [each[1:3] for each in samples(tmp_path) if each.name == "nanprobe_workers"] == [({}, 5)]


def test_a_restart_under_the_same_id_shows_only_the_new_worker(tmp_path):
    beat(tmp_path, "old", age=900, silence=20, steps=700)  # killed, and not yet silent
    beat(tmp_path, "new", age=10, steps=3)
    assert steps(tmp_path) == {("a", "0"): 3}
    beat(tmp_path, "new", state="stopped", age=10)
    assert steps(tmp_path) == {}


def test_a_killed_worker_is_silent_until_another_starts(tmp_path):
    beat(tmp_path, "1", "neighbour")
    beat(tmp_path, "2", "killed", silence=300)
    assert states(tmp_path) == {("neighbour", "0"): "armed", ("killed", "0"): "silent"}
    beat(tmp_path, "3", "restarted", state="starting", age=5)
    assert states(tmp_path) == {("neighbour", "0"): "armed", ("restarted", "0"): "starting"}


def test_earlier_runs_count_as_no_worker(tmp_path):
    beat(tmp_path, "1", "a", state="stopped", age=200_000)
    beat(tmp_path, "2", "b", age=200_000, silence=100_000)
    assert [(each.name, each.value) for each in samples(tmp_path)] == [("nanprobe_workers", 0)]


def test_a_strangers_text_stays_inside_its_label(tmp_path):
    text = 'x"} 1\nup{a="\\\x1b[2J\ud800é'
    beat(tmp_path, "1", text, warnings={text: 2})
    [warning] = [each for each in samples(tmp_path) if "early_warnings" in each.name]
    shown = 'x"} 1\\nup{a="\\\\x1b[2J\\ud800é'
    assert (warning.labels, warning.value) == ({"server": shown, "rank": "0", "kind": shown}, 2)


def test_a_damaged_heartbeat_is_named_on_stderr_alone(tmp_path):
    beat(tmp_path, "1", steps=7)
    worker_path(tmp_path, "2").write_text("{")
    assert steps(tmp_path) == {("a", "0"): 7}
    assert "2.json is not valid JSON" in run_cli("status", tmp_path, "--prometheus").stderr


def test_it_has_every_metric_and_label_that_the_alerts_use(tmp_path):
    beat(tmp_path, "1", disk_quota=9, warnings={"growth": 1}, audit=AuditFigures(), contain="fail")
    labels = {each.name: set(each.labels) for each in samples(tmp_path)}
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]:
        has = set().union(*(labels[name] for name in re.findall(r"nanprobe_\w+", rule["expr"])))
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule["expr"])))
        assert {"server", *grouped} <= has | {"job", "instance"}, rule["alert"]


@pytest.mark.parametrize("other", ["--json", "--all"])
def test_it_goes_with_no_other_flag(tmp_path, other):
    result = run_cli("status", tmp_path, "--prometheus", other)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"--prometheus does not go with {other}" in result.stderr


def test_it_needs_neither_torch_nor_vllm(tmp_path):
    beat(tmp_path, "1", steps=7)
    code = "from nanprobe.cli import main; main()"
    done = run_python(code, "status", tmp_path, "--prometheus", without=["torch", "vllm"])
    assert 'nanprobe_steps_total{rank="0",server="a"} 7.0' in done.stdout, done.stderr
