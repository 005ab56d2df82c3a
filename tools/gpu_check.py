"""Checks and times nanprobe's kernels on this machine's GPU, in under ten minutes.

It runs from a clone, installs nothing, and needs neither vLLM nor a network.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("torch", "triton", "numpy", "click", "rich", "safetensors", "pytest", "hypothesis")
_DESCRIBE = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
_DOCTOR = """
from dataclasses import replace
from nanprobe import cli
from nanprobe.engines.vllm import profile
profile.PROFILE = replace(profile.PROFILE, checks=())  # a clone need not be installed
cli.main(["doctor"])
"""


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float  # it may also use what the steps before it left
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    skipped: str = ""  # why, if it is


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    output = parser.parse_args().output.resolve()
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        parser.exit(2, f"{sys.executable} lacks packages. Run: pip install {' '.join(missing)}\n")
    gpu = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True)
    if gpu.returncode:
        cause = gpu.stderr.strip().rpartition("\n")[2]
        parser.exit(2, f"torch finds no GPU ({cause}). Without one, run `make test`.\n")
    return run(list(steps(output)), output, gpu.stdout.strip())


def steps(output: Path) -> Iterator[Step]:
    python = [sys.executable, "-m"]
    pytest = [*python, "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    switched_on = {"NANPROBE": "1", "NANPROBE_DIR": str(output)}
    yield Step("doctor", 90, [sys.executable, "-c", _DOCTOR], switched_on)
    yield Step("tests", 120, [*pytest, "tests/device"])
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"
    )
    files = [f"tests/device/test_{name}.py" for name in ("ledger", "bounds", "copy")]
    yield Step(
        "sanitizer",
        100,
        [str(sanitizer), "--tool", "memcheck", "--error-exitcode", "1", *pytest, *files],
        # torch's own allocator would put a tensor's neighbours inside the same allocation.
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        "" if sanitizer else "compute-sanitizer is not installed",
    )
    for name, group in (("benchmark", "gpu"), ("designs", "designs")):
        yield Step(name, 130, [*python, "bench", group, "--json", str(output / f"{name}.json")])


def run(all_steps: Sequence[Step], output: Path, title: str) -> int:
    """Goes on after a failure. Every line is saved as it is printed, in case the GPU hangs."""
    output.mkdir(parents=True, exist_ok=True)
    path, deadline, outcomes = output / "results.txt", time.monotonic(), {}
    with path.open("w", buffering=1, encoding="utf-8") as results:

        def say(text: str) -> None:
            print(text, flush=True)
            print(text, file=results)

        say(title)
        for step in all_steps:
            say(f"\n== {step.name}")
            started, deadline = time.monotonic(), deadline + step.seconds
            outcome = f"skipped: {step.skipped}"
            if not step.skipped:
                with _started(step, deadline - started) as process:
                    for text in process.stdout or ():
                        say(text.rstrip())
                is_late = time.monotonic() >= deadline
                failure = "FAILED: out of time" if is_late else f"FAILED: exit {process.returncode}"
                outcome = failure if process.returncode else "passed"
            outcomes[step.name] = f"{outcome} ({time.monotonic() - started:.0f} s)"
            say(f"== {step.name} {outcomes[step.name]}")
        say("".join(f"\n{name:<11}{outcome}" for name, outcome in outcomes.items()))
    print(f"\nAll of this is in {path}. Please send that folder to nanprobe's maintainers.")
    return int(any(each.startswith("FAILED") for each in outcomes.values()))


@contextlib.contextmanager
def _started(step: Step, seconds: float) -> Iterator["subprocess.Popen[str]"]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("NANPROBE")}
    paths = [ROOT, ROOT / "tools", *filter(None, [env.get("PYTHONPATH")])]
    env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", **step.env}
    with subprocess.Popen(
        step.command,
        cwd=ROOT,
        env=env | {"TRITON_INTERPRET": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, kill)
        timer.start()
        try:
            yield process
            process.wait()
        finally:
            timer.cancel()
            kill()


if __name__ == "__main__":
    sys.exit(main())
