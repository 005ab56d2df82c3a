"""Compiles the kernels with no GPU, and prints what the compiler made of them as JSON.

It is a process of its own, since Triton chooses between compiler and interpreter at import.
"""

import itertools
import json
import os
import re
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

_SCANNING = {"probe": "the probe", "scan": "the scan of a table"}


def rows() -> Iterator[Row]:
    compiled = describe("sm_90", "sm_100")
    for target, (name, title) in itertools.product(compiled, _SCANNING.items()):
        found = compiled[target][name]
        beside = {
            "registers": figure([found["registers"]]),
            "16-byte loads in flight in a thread": figure([found["loads_in_flight"]]),
            "instructions for each": figure([found["instructions_per_load"]]),
            "before the first": figure([found["instructions_before_load"]]),
            "atomics": figure([found["atomics"]]),
            "compiles in": figure([found["seconds"]], "s"),
        }
        label = f"Spills on the healthy path of {title}, for {target}"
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
        kernels.scan_held(ledger, ledger, ledger, [1] * 4)
    figures = {}
    for name, kernel in watched.items():
        started = time.perf_counter()
        (code,) = (compiled.asm for compiled in kernel.compile())
        found: dict[str, Any] = {"seconds": time.perf_counter() - started}
        if "cubin" not in code:
            found["wide_loads"] = code["amdgcn"].count("load_dwordx4")
        elif name in _SCANNING:
            found |= asdict(sass.read(code["cubin"]))
        else:
            found |= sass.resources(code["cubin"])
        if "ptx" in code:
            first = re.search(
                r"griddepcontrol\.wait|\.global\.", code["ptx"].partition(".entry")[2]
            )
            found["waits_first"] = bool(first and "wait" in first[0])
        figures[name] = found
    return figures


if __name__ == "__main__":
    print(json.dumps({target: _compile(target) for target in sys.argv[1:]}))
