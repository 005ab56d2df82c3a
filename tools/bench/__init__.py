"""The benchmarks. Each group is a module with a function `rows`. See docs/performance.md."""

import importlib

from bench.figures import Row

GROUPS = ("attach", "scan", "engine", "stall", "audit", "replay", "compiler", "gpu")


def measure(group: str) -> list[Row]:
    return list(importlib.import_module(f"bench.{group}").rows())
