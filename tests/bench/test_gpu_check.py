"""`tools/gpu_check.py`, as far as it goes without a GPU."""

import os
import subprocess
import sys

import psutil
import pytest

import gpu_check
from gpu_check import Step


def python(name, code, seconds=60):
    return Step(name, seconds, [sys.executable, "-c", code])


def test_it_goes_on_after_a_failure_and_saves_each_line_at_once(tmp_path, capsys):
    hang = "import subprocess, time; print(subprocess.Popen(['sleep', '99']).pid); time.sleep(99)"
    results = tmp_path / "results.txt"
    steps = [
        python("hangs", hang, seconds=2),
        python("fails", "print('so far'); exit(3)"),
        Step("absent", 1, [], skipped="not installed"),
        python("reads", f"assert 'so far' in open({str(results)!r}).read()"),
    ]
    assert gpu_check.run(steps, tmp_path, "a GPU") == 1
    lines = results.read_text().splitlines()
    assert [line.rpartition(" (")[0] for line in lines[-4:]] == [
        "hangs      FAILED: out of time",
        "fails      FAILED: exit 3",
        "absent     skipped: not installed",
        "reads      passed",
    ]
    assert capsys.readouterr().out.splitlines()[: len(lines)] == lines
    orphan = int(lines[3])
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == "zombie"


def test_the_steps_cannot_take_ten_minutes(tmp_path):
    assert sum(step.seconds for step in gpu_check.steps(tmp_path)) < 580


@pytest.mark.slow
def test_each_step_starts_with_only_the_packages_that_it_asks_for(tmp_path, monkeypatch):
    absent = ["vllm", "rig", "h5py", "prometheus_client", "msgspec", "charset_normalizer"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent!r}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    steps = [step for step in gpu_check.steps(tmp_path) if step.name != "sanitizer"]
    code = gpu_check.run(steps, tmp_path, "no GPU")
    printed = (tmp_path / "results.txt").read_text()
    assert code == 0, printed
    assert "SKIPPED" in printed
    assert (tmp_path / "designs.json").exists()


@pytest.mark.slow
def test_without_a_gpu_it_says_so(tmp_path):
    command = [sys.executable, gpu_check.__file__, "--output", tmp_path / "out"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, "torch finds no GPU" in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
