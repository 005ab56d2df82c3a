"""Runs groups of benchmarks, and prints and saves each row as it comes."""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench import GROUPS, send_rows
from bench.figures import HEADING, Row, line


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), metavar="PATH")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    for name in [name for name in os.environ if name.startswith("NANPROBE")]:
        del os.environ[name]

    machine = _machine()
    saved: dict[str, Any] = {"machine": machine, "failed": [], "rows": []}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    print(f"{machine}\n\n{HEADING}", flush=True)
    for group in options.groups or GROUPS:
        for row in _in_a_new_process(group):
            if row is None:  # the other groups' minutes need not be lost
                saved["failed"].append(group)
            else:
                print(line(row.cells()), flush=True)
                saved["rows"].append(asdict(row) | {"verdict": row.verdict.strip("*")})
            options.json.write_text(json.dumps(saved))
    if saved["failed"]:
        print(f"These groups failed: {', '.join(saved['failed'])}.", file=sys.stderr)
    return int(bool(saved["failed"]))


def _in_a_new_process(group: str) -> Iterator[Row | None]:
    """So that no group inherits another's threads, hooks or memory. None says that it failed."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=send_rows, args=(group, sender))
    with sender:
        process.start()
    with receiver, contextlib.suppress(EOFError):
        while True:
            yield receiver.recv()
    process.join()
    if process.exitcode:
        yield None


def _machine() -> str:
    import torch

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{next(models, platform.machine())}, {torch.get_num_threads()} threads, {gpu}; Python "
        f"{platform.python_version()}, torch {torch.__version__}, "
        f"Triton {importlib.import_module('triton').__version__}."
    )


if __name__ == "__main__":
    sys.exit(main())
