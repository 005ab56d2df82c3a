"""Runs commands on the rig's kernels. Importing vLLM is slow, so all tests share one process."""

import atexit
import dataclasses
import functools
import json
import tempfile
from pathlib import Path

from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from rig.offline import Offline
from tests.helpers import embedded_record


@functools.cache
def shared():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    rig = Offline(folder.name).__enter__()
    atexit.register(rig.stop)
    return rig


def command(*arguments, faults=(), prelude=""):
    """`prelude` is code that runs first, for a fault that the rig has no name for."""
    code = f"{prelude}\nfrom nanprobe.cli import main; main()"
    return shared().run("-c", code, *arguments, faults=faults)


def command_json(*arguments, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def replay(path, *faults, options=(), prelude=""):
    return command_json("replay", path, *options, faults=faults, prelude=prelude)


def cures(result):
    """The what-ifs that cure it. Each of the others must have been run, and have failed."""
    assert None not in [each["cures"] for each in result["what_if"]], result["what_if"]
    return [each["name"] for each in result["what_if"] if each["cures"]]


def kernel_agrees(path, *options):
    """Whether a sound kernel, given the rebuilt call, computes what the reference does."""
    file = Path(path) / "snapshot.safetensors" if Path(path).is_dir() else path
    with tempfile.TemporaryDirectory() as folder:
        record = dataclasses.replace(embedded_record(file), cause="mismatch")
        write_snapshot(copy := Path(folder) / "copy.safetensors", read_snapshot(file), record)
        result = replay(copy, options=options)
    runs = [run for run in (result["native_details"], result["backend"]) if run]
    assert all(run["runs"] for run in runs), runs
    return not any(run["failures"] for run in runs)


def script_status(path, folder, *faults):
    """Writes the script, and runs it where nanprobe cannot be imported."""
    script = folder / "repro.py"
    command_json("replay", path, "--script", script, "--force")
    code = "import runpy, sys; assert 'nanprobe' not in sys.modules; sys.modules['nanprobe'] = None"
    run = f"{code}; runpy.run_path(sys.argv[1], run_name='__main__')"
    return shared().run("-c", run, script, faults=faults).returncode
