"""The benchmarks. Each group is a module with a function `rows`. See docs/performance.md."""

import importlib
import logging

from bench.figures import Row

GROUPS = ("attach", "scan", "engine", "stall", "audit", "replay", "compiler", "gpu")


def measure(group: str) -> list[Row]:
    # The faults are planted, so their lines are no news.
    logging.getLogger("nanprobe").addFilter(lambda line: " Incident in " not in line.getMessage())
    return list(importlib.import_module(f"bench.{group}").rows())
