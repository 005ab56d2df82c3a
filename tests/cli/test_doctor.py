import json

import pytest

from nanprobe.engines import doctor
from tests.conftest import HAS_GPU
from tests.helpers import cli_json, run_cli, run_python


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


@pytest.mark.slow
def test_a_good_set_up_passes_without_vllm(monkeypatch):
    monkeypatch.setenv("NANPROBE", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    done = run_python("from nanprobe.cli import main; main()", "doctor", "--json", without=["vllm"])
    assert done.returncode == 0, done.stdout + done.stderr
    passed = dict.fromkeys(
        ["settings", "folder", "plugin", "VLLM_PLUGINS", "eager", "compiled"], "ok"
    )
    assert statuses(json.loads(done.stdout)) == passed | {
        "SGLang": "skipped",
        "cuda graph": "ok" if HAS_GPU else "skipped",
    }


@pytest.mark.gpu
def test_the_probe_works_under_real_cuda_graphs():
    assert statuses(cli_json("doctor"))["cuda graph"] == "ok"


def test_the_graph_check_passes_on_the_graph_stand_in(monkeypatch):
    import torch

    from nanprobe.device.link import HostLink
    from nanprobe.device.selftest import self_test
    from rig import graphs

    for name, replacement in graphs.replacements().items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    replays = graphs.counts["replays"]
    self_test(HostLink(torch.device("cpu")), "auto", doctor._captured)
    assert graphs.counts["replays"] == replays + 2


@pytest.mark.parametrize(
    ("name", "value", "line"),
    [
        ("VLLM_PLUGINS", "lora, nanprobe", "failed  VLLM_PLUGINS"),
        ("NANPROBE_LEVEL", "loud", "failed  settings"),
        ("NANPROBE_DIR", f"{__file__}/below", "failed  folder"),
    ],
)
def test_a_fault_in_the_set_up_is_named(monkeypatch, name, value, line):
    monkeypatch.setattr(doctor, "_self_tests", lambda _: ())  # they take seconds, and pass above
    monkeypatch.setenv(name, value)
    result = run_cli("doctor")
    [failure] = [each for each in result.stdout.splitlines() if each.startswith("failed")]
    assert (result.exit_code, failure.startswith(line), value in failure) == (1, True, True)
