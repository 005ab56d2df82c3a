"""What the commands say of a worker that was killed, or of a file that was damaged in transit."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

import nanprobe
from nanprobe.cli import main
from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from nanprobe.incident.workers import Worker, write_worker
from nanprobe.settings import Settings
from tests.helpers import GOLDEN, cli_json, embedded_record, run_cli

SNAPSHOT = GOLDEN / "snapshot.safetensors"


@pytest.fixture
def pending(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "incident")
    record = json.loads((folder / "incident.json").read_text())
    record |= {"cause": "unknown", "snapshot": {"state": "pending"}, "worker": "a" * 12}
    (folder / "incident.json").write_text(json.dumps(record))
    return folder


def test_a_whole_snapshot_is_not_pending(pending):
    shown = cli_json("show", pending)
    assert (shown["cause"], shown["snapshot"]["state"]) == ("computed", "complete")


@pytest.mark.parametrize(("silence", "state"), [(1, "pending"), (600, "none"), (None, "none")])
def test_a_snapshot_is_pending_only_while_its_worker_lives(pending, silence, state):
    (pending / "snapshot.safetensors").unlink()
    if silence:
        write_worker(pending.parent, Worker("a" * 12, 0, "armed", 0, int(time.time()) - silence))
    assert cli_json("show", pending)["snapshot"]["state"] == state


@pytest.mark.parametrize("command", [["replay"], ["minimize", "-o", "x"], ["report", "-o", "x.md"]])
def test_damaged_tensors_are_refused_by_whatever_reads_them(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "new.safetensors"
    write_snapshot(path, read_snapshot(SNAPSHOT), embedded_record(SNAPSHOT))
    assert read_snapshot(path).tensors.keys() == read_snapshot(SNAPSHOT).tensors.keys()
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    result = run_cli(*command, path)
    assert (result.exit_code, "do not match their checksum" in result.stderr) == (2, True)
    assert cli_json("show", path)["cause"] == "computed"


def test_advice_names_only_commands_options_and_settings_that_exist():
    root = Path(nanprobe.__file__).parent
    source = " ".join(path.read_text() for path in root.rglob("*.py"))
    advised = re.findall(
        r"(?:`|: |\"|[Rr]un |See |use |until )nanprobe ([a-z]+)([^`\"\n#]*)", source
    )
    advised = [(name, rest) for name, rest in advised if name in main.commands or "--" in rest]
    assert len({name for name, _ in advised}) >= 8
    for name, rest in advised:
        options = {flag for each in main.commands[name].params for flag in each.opts}
        assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", rest)) <= options, (name, rest)
    ours = {flag for each in main.commands.values() for x in each.params for flag in x.opts}
    assert (
        set(re.findall(r"(?:[Rr]aise|[Gg]ive|pass|drop|out|with|so) (--[a-z-]+)", source)) <= ours
    )
    keys = {
        *re.findall(r"(?:set|with|that) NANPROBE_([A-Z_]+)", source),
        *re.findall(r"the setting (\w+)", source),
    }
    assert {key.lower() for key in keys} <= Settings.__dataclass_fields__.keys()
