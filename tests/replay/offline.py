"""Runs commands on the rig's kernels. Importing vLLM is slow, so all tests share one process."""

import atexit
import dataclasses
import functools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from rig import Fault
from rig.offline import Offline
from tests.helpers import embedded_record, run_cli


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


def run_alone(*command, faults=(), upstream=False, prelude=""):
    """Runs a script or `pytest` where nanprobe cannot be imported, nor vLLM with `upstream`."""
    code = f"""{prelude}
import os, runpy, sys
assert "nanprobe" not in sys.modules
sys.modules["nanprobe"] = None
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
sys.argv.pop(0)
(runpy.run_module if sys.argv[0] == "pytest" else runpy.run_path)(sys.argv[0], run_name="__main__")
"""
    return shared().run("-c", code, *command, faults=faults, upstream=upstream)


def script_status(path, folder, *faults):
    """Writes the script and runs it, and again without vLLM if it says that it needs none."""
    script = folder / "repro.py"
    assert run_cli("replay", path, "--script", script, "--force").exit_code == 0
    return status_of(script, *faults)


def status_of(script, *faults):
    needs = re.search(r"This file needs (.*?)\.( |$)", " ".join(script.read_text().split()))[1]
    places = [False] if "vllm" in needs else [False, True]
    runs = [run_alone(script, faults=faults, upstream=each) for each in places]
    assert len({each.returncode for each in runs}) == 1, [
        each.stdout + each.stderr for each in runs
    ]
    assert runs[0].returncode != 125, runs[0].stderr
    return runs[0].returncode


def assert_one_file_test(path, folder, fault, rounding=0):
    """Random operands give one file, which tells a sound kernel from `fault` and from zeros.

    Without vLLM, the kernel must be given the same values as with it, up to `rounding`.
    """
    zeros = Fault(fault.leaf, rows="all", value=0)
    case, script = folder / "random.safetensors", folder / "test_random.py"
    command_json("minimize", path, "--random", "-o", case, "--force", faults=[fault])
    note = run_cli("replay", case, "--script", script, "--force").stderr
    assert note.endswith("holds no user data.\n"), note
    assert_made_from_seeds(script)
    assert (run_alone(script, faults=[zeros]).returncode, status_of(script)) == (1, 0)
    places = [False, True] if "chosen_build" in script.read_text() else [False]
    seen = [_failing_call(script, fault, upstream) for upstream in places]
    torch.testing.assert_close(seen[0], seen[-1], rtol=rounding, atol=rounding, equal_nan=True)


def assert_made_from_seeds(script):
    """The rig's operands are so small that their values would fit the text. A server's do not."""
    spelt = re.findall(
        r'"(\w+)": unpacked\(PACKED.\d+., torch.b?float\w+, .(\d+)', script.read_text()
    )
    assert not [name for name, count in spelt if int(count) > 32]


def _failing_call(script, fault, upstream):
    """The tensors that the kernel is given, with packed values as their bytes."""
    done = run_alone(script, faults=[dataclasses.replace(fault, witness=True)], upstream=upstream)
    assert (done.returncode, "has bad rows" in done.stdout) == (1, True), done.stderr
    [witness] = shared().witnesses()
    tensors = {name: x for name, x in witness.items() if isinstance(x, torch.Tensor)}
    return {n: x.view(torch.uint8) if x.element_size() == 1 else x for n, x in tensors.items()}


def test_in(report, folder):
    """Has a shell write the test that a Markdown report holds, as its reader would."""
    [commands] = re.findall(r"(?ms)^```sh\n(cat > test_kernel.py .*?^EOF\n)pytest ", report)
    subprocess.run(["sh"], input=commands, text=True, cwd=folder, check=True)
    return folder / "test_kernel.py"
