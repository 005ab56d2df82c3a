"""Runs groups of benchmarks, prints their table and saves every sample as JSON."""

import argparse
import concurrent.futures
import importlib
import json
import multiprocessing
import os
import platform
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from bench import GROUPS, measure
from bench.figures import Row, table


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), metavar="PATH")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    for name in [name for name in os.environ if name.startswith("NANPROBE")]:
        del os.environ[name]

    rows: list[Row] = []
    failed = []
    for group in options.groups or GROUPS:
        started = time.monotonic()
        print(f"{group}...", end=" ", file=sys.stderr, flush=True)
        try:
            rows += _in_a_new_process(group)
        except Exception:  # the other groups' minutes need not be lost
            traceback.print_exc()
            failed.append(group)
        print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)

    machine = _machine()
    print(f"{machine}\n\n{table(rows)}")
    described = [asdict(row) | {"verdict": row.verdict.strip("*")} for row in rows]
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps({"machine": machine, "failed": failed, "rows": described}))
    if failed:
        print(f"These groups failed: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


def _in_a_new_process(group: str) -> list[Row]:
    """So that no group inherits another's threads, hooks or memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, group).result()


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
