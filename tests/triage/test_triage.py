"""The command, on folders."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import nanprobe
from nanprobe.incident import ranks
from nanprobe.incident.store import Incident
from tests.helpers import GOLDEN, cli_json, run_cli, run_python
from tests.triage.fleets import EPOCH, HOUR, MOE, Process, server, write


@pytest.fixture
def hosts(tmp_path):
    """Long prompts fail on each start of host0. The other hosts have no incident."""
    processes = [Process(f"p{n}", f"host{n % 6}", started=EPOCH + n * HOUR) for n in range(54)]
    for n, process in enumerate(processes[::6]):
        process.hit((1 + n * n / 2) * HOUR, kv_len=8200 + 99 * n, batch_size=[4, 8][n % 2])
    return write(processes, tmp_path / "all hosts")


def dimensions(*paths):
    [group] = cli_json("triage", *paths)["groups"]
    return {pattern["dimension"] for pattern in group["patterns"]}


def test_the_text_gives_the_pattern_and_what_was_ruled_out(hosts):
    shown = run_cli("triage", hosts).stdout
    assert "FA4 prefill attention, cause computed: 9 hits in 9 incidents on 9 workers." in shown
    assert "9 of 9 had KV length ≥ 8192, against 3% of healthy prefills." in shown
    assert "on one GPU, host0-gpu0, which had 17% of the traffic." in shown
    assert "No pattern by batch size or uptime." in shown


@pytest.mark.slow
def test_a_real_tracers_repeats_and_healthy_counts_give_the_pattern(tmp_path):
    model = torch.nn.Sequential(linear := torch.nn.Linear(4, 4))
    sound = linear.forward
    linear.forward = lambda x: sound(x) * (torch.nan if x.shape[1] >= 512 else 1)
    with torch.no_grad(), nanprobe.attach(model, tmp_path) as attachment:
        for step in range(300):
            model(torch.ones(1, 512 + step if step % 30 == 29 else 20 + step, 4))
            attachment._tracer.flush(60)
    [group] = cli_json("triage", tmp_path)["groups"]
    assert [pattern["sentence"] for pattern in group["patterns"]] == [
        "10 of 10 had sequence length ≥ 512, against 0% of healthy whole-input forwards."
    ]


def test_hosts_without_incidents_are_the_baseline(hosts):
    assert dimensions(*hosts.iterdir()) == {"kv_len", "gpu", "host"}
    assert dimensions(hosts / "host0") == {"kv_len"}


def test_incidents_picked_one_by_one_are_not_compared_with_other_workers(hosts):
    for beat in hosts.glob("host[1-5]/.workers/*"):
        beat.rename(hosts / "host0" / ".workers" / beat.name)
    assert "gpu" in dimensions(hosts / "host0")
    assert dimensions(*hosts.glob("host0/p*")) == {"kv_len"}


def test_copies_and_older_heartbeats_count_once(hosts, tmp_path):
    copy = shutil.copytree(hosts, tmp_path / "copy")
    for beat in copy.glob("*/.workers/*"):
        older = {"exposure": {"prefill": {"8192": {"8": 9}}}, "steps": 1}
        beat.write_text(json.dumps(json.loads(beat.read_text()) | older))
    assert cli_json("triage", copy, hosts, hosts) == cli_json("triage", hosts)


def test_damaged_files_are_named_and_skipped(hosts):
    damaged = [hosts / "host0/p0-0/incident.json", hosts / "host1/.workers/p1.json"]
    for path in damaged:
        path.write_text(path.read_text()[:50])
    for paths in ([hosts], [*hosts.glob("host0/p*"), hosts / "host1"]):
        result = run_cli("triage", *paths, "--json")
        assert all(str(path) in result.stderr for path in damaged)
        assert json.loads(result.stdout)["groups"][0]["hits"] == 8


@pytest.mark.parametrize(("starts", "note"), [(1, "in one process"), (3, "too little is known")])
def test_one_gpu_is_mentioned_before_it_can_be_blamed(starts, note, tmp_path):
    processes = [Process(f"p{n}", started=EPOCH + n * 99 * HOUR) for n in range(starts)]
    for n in range(6):
        processes[n % starts].hit(HOUR * (n + 1), kv_len=300 + 300 * n)
    shown = run_cli("triage", write([*processes, Process("other", "host1")], tmp_path)).stdout
    assert "All were on one GPU, host0-gpu0" in shown
    assert note in shown


def test_one_incident_is_too_few():
    [group] = cli_json("triage", GOLDEN)["groups"]
    assert group["patterns"] == []
    assert "Too few" in run_cli("triage", GOLDEN).stdout


def test_no_incident_and_no_folder(tmp_path):
    assert cli_json("triage")["groups"] == cli_json("triage", tmp_path)["groups"] == []
    assert run_cli("triage", GOLDEN, tmp_path / "gone").exit_code == 2


def test_no_snapshot_is_opened_and_nothing_heavy_is_imported(hosts):
    for folder in hosts.glob("host0/p*"):
        for name in ("snapshot.safetensors", "timeline.h5"):
            shutil.copy(GOLDEN / name, folder)
    # The audit hook does not see native code. But whatever opens a pipe waits for ever.
    (pipe := hosts / "host0/p0-0/snapshot.safetensors").unlink()
    os.mkfifo(pipe)
    code = """
sys.addaudithook(lambda event, more: event == "open" and print(more[0], file=sys.stderr))
from nanprobe.cli import main; main()"""
    result = run_python(code, "triage", hosts, without=("torch", "numpy", "h5py"), timeout=60)
    assert "9 of 9" in result.stdout, result.stderr
    opened = [line for line in result.stderr.splitlines() if line.startswith(str(hosts))]
    assert {Path(line).suffix for line in opened} == {".json"}


@pytest.mark.slow
def test_odd_values_in_records_and_heartbeats_never_crash_it(hosts):
    draw = random.Random(0)
    odd = [0, -1, 10**400, -(10**400), 1e300, "", "\x1b[31m", "0001-01-01T00:00+23:00", None, {}]
    record = json.loads((hosts / "host0/p0-0/incident.json").read_text())
    repeat = {"step": 9, "time": record["time"], "requests": record["batch"]["requests"][:1]}
    record["repeats"] = {"count": 1, "recent": [repeat | {"batch_size": 4}]}
    (hosts / "host0/p0-0/incident.json").write_text(json.dumps(record))
    shutil.move(hosts / "host1/.workers/p1.json", hosts / "host0/.workers")  # a second host
    for path in (hosts / "host0/p0-0/incident.json", hosts / "host0/.workers/p0.json"):
        whole = path.read_text()
        for _ in range(60):
            damaged = json.loads(whole)
            for holder, key in draw.sample(list(_leaves(damaged)), 2):
                holder[key] = draw.choice([v for v in odd if type(v) is type(holder[key])] or odd)
            path.write_text(json.dumps(damaged))
            result = run_cli("triage", hosts / "host0", *draw.choice([[], ["--json"]]))
            assert result.exit_code == 0
            assert "\x1b" not in result.output
        path.write_text(whole)


def _leaves(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item) if isinstance(item, dict | list) else [(value, key)]


def test_merging_stays_linear_when_runs_share_their_steps_and_ids(monkeypatch):
    incidents = []
    for run in range(500):
        for process in server(f"run{run}", 2, started=EPOCH + 5 * run):
            site = replace(MOE, site=f"site{process.rank}", order=process.rank)
            process.hit(1, origin=site, request="same")
            incidents += [Incident(each, Path(), None) for each in process.records.values()]
    comparisons, follows = [], ranks._follows
    monkeypatch.setattr(ranks, "_follows", lambda *pair: comparisons.append(1) or follows(*pair))
    events = ranks.merge_ranks(incidents)
    assert [[each.record.worker for each in event.members] for event in events] == [
        [f"run{run}r0", f"run{run}r1"] for run in range(500)
    ]
    assert len(comparisons) < 20 * len(incidents)
