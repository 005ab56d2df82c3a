"""The benchmarks of docs/reference/performance.md. Each group is a module with `rows`."""

import importlib
import logging
import os
from multiprocessing.connection import Connection

from bench.figures import Row

GROUPS = (
    "attach",
    "scan",
    "engine",
    "stall",
    "audit",
    "replay",
    "compiler",
    "launches",
    "gpu",
    "designs",
)


def send_rows(group: str, sender: "Connection[Row, Row]") -> None:
    os.set_inheritable(sender.fileno(), False)  # a group's own children must not hold it open
    # The faults are planted, so their lines are no news.
    logging.getLogger("nanprobe").addFilter(lambda line: " Incident in " not in line.getMessage())
    for row in importlib.import_module(f"bench.{group}").rows():
        sender.send(row)
