"""`make demo`, as a user runs it."""

import re
import subprocess
import sys

import psutil
import pytest

from tests.helpers import affected, blame, cli_json, run_python


@pytest.mark.parametrize(
    ("options", "threshold", "length"),
    [([], 8192, 8301), (["--threshold", "32", "--kernels", "triton"], 32, 32)],
    ids=["as-make-runs-it", "compiled-kernels"],
)
def test_the_main_job(tmp_path, pytestconfig, options, threshold, length):
    command = [sys.executable, "tools/demo.py", "--output", tmp_path, *options]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in (
        "The fault is planted",
        "torch.compile took",
        "Graph capturing finished",
        "Extended KV cache to",
        "short: HTTP 200",
        "It left no incident",
        "bystander: HTTP 200",
        "long: HTTP 400 'Out of range float values are not JSON compliant",
        "\nFA4 prefill attention produced NaN or Inf from finite operands in layer 1 "
        f"at KV length {length}.\n",
        "so the kernel is at fault: FA4 prefill attention. The kernel reproduces it.",
        f"still fails on one request at KV length {threshold} and query length 1. "
        f"KV length {threshold - 1} passes. Random operands fail too",
        "steady: HTTP 500 'The model computed NaN or Inf, so nanprobe stopped this request.'",
        "contained a bad step: retried cmpl-passing",
    ):
        assert expected in done.stdout
    passing, healthy = re.findall(r"(?:passing|healthy): HTTP 200 (.*)", done.stdout)
    assert passing == healthy
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in str(p.info)]

    [incident] = cli_json("list", tmp_path / "incidents")
    assert blame(incident) == ("attention.prefill", 1, "computed")
    assert incident["origin"]["backend"] == "FLASH_ATTN (FA4)"
    environment = incident["environment"]
    assert (environment["compilation"], environment["async_scheduling"]) == ("VLLM_COMPILE", True)
    log = (tmp_path / "server" / "engine.log").read_text()
    assert "enable_prefix_caching=True" in log
    # One variant of each, and no launch that the simulator found fault with.
    compiled = re.findall(r"running (\w+) as compiled for sm_100", log)
    kernels = [f"{name}_kernel" for name in ("begin", "blame", "copy", "probe", "scan")]
    assert sorted(compiled) == kernels * ("triton" in options)
    assert not re.search("KernelFaultError|nanprobe.* failed", log)
    [name] = affected(incident)
    assert name.startswith("cmpl-long-")
    [request] = [each for each in incident["batch"]["requests"] if each["affected"]]
    assert (request["phase"], request["query_len"], request["kv_len"]) == (
        "prefill",
        length,
        length,
    )
    assert re.search(f"Incident in {re.escape(incident['path'])}.*nanprobe show", done.stdout)

    code = "from nanprobe.cli import main; main()"
    small = tmp_path / "small.safetensors"
    [request] = cli_json("show", small)["batch"]["requests"]
    assert (request["id"], request["kv_len"]) == (name, threshold)
    replayed = run_python(code, "replay", small, "--json", without=["vllm", "triton"])
    assert '"reference": "finite"' in replayed.stdout, replayed.stderr
