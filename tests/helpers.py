import json
import subprocess
import sys
import time
from pathlib import Path

from click.testing import CliRunner

from nanprobe.cli import main
from nanprobe.incident.store import find_incidents

GOLDEN = Path(__file__).parent / "golden" / "v1"


def run_cli(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


def cli_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=_reject)


def _reject(constant):
    raise AssertionError(f"{constant} is not JSON")


def run_python(code, *arguments, without=(), **options):
    """Runs code in a new process, in which the packages in `without` cannot be imported."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def affected(incident):
    return [each["id"] for each in incident["batch"]["requests"] if each["affected"]]


def blame(incident):
    return incident["origin"]["kind"], incident["origin"]["layer"], incident["cause"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def evidence(incident):
    return " ".join(incident["evidence"])


def embedded_record(snapshot):
    [incident] = find_incidents(snapshot).incidents
    return incident.record


def launches_in(profile):
    """The kernels that nanprobe's operators stand for, in what torch's profiler saw."""
    kernels = {"nanprobe::begin": 1, "nanprobe::probe": 1, "nanprobe::scan_held": 3}
    return sum(kernels.get(event.name, 0) for event in profile.events())
