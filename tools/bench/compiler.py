"""Compiles the kernels with no GPU, and prints what the compiler made of them as JSON.

It is a process of its own, since Triton chooses between compiler and interpreter at import.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from bench import sass, variants
from bench.figures import Row, figure
from nanprobe.device import kernels, layout


def rows() -> Iterator[Row]:
    for target, found in describe("sm_90", "sm_100").items():
        beside = {
            "registers": figure([found["registers"]]),
            "16-byte loads in flight in a thread": figure([found["loads_in_flight"]]),
            "instructions for each": figure([found["instructions_per_load"]]),
            "before the first": figure([found["instructions_before_load"]]),
            "atomics": figure([found["atomics"]]),
            "compiles in": figure([found["seconds"]], "s"),
        }
        label = f"Spills on the healthy path for {target}"
        yield Row(label, figure([found["spills"]]), 0, beside=beside)


def describe(*targets: str) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        printed = subprocess.check_output([sys.executable, "-m", __name__, *targets], env=env)
    return dict(json.loads(printed))


def _compile(target: str) -> dict[str, Any]:
    ledger = torch.zeros(64, dtype=torch.int64)
    with variants.watch(target) as watched:
        kernels.begin(ledger, [0] * (4 + layout.SPACES))
        kernels.probe(ledger, ledger, [], [], [0])
    started = time.perf_counter()
    _, probe = (compiled.asm for kernel in watched for compiled in kernel.compile())
    figures: dict[str, Any] = {"seconds": time.perf_counter() - started}
    if "cubin" in probe:
        return figures | asdict(sass.read(probe["cubin"]))
    return figures | {"wide_loads": probe["amdgcn"].count("load_dwordx4")}


if __name__ == "__main__":
    print(json.dumps({target: _compile(target) for target in sys.argv[1:]}))
