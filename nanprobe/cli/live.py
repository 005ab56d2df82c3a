"""What the commands for running workers share."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from nanprobe import settings
from nanprobe.cli import common
from nanprobe.errors import IncidentError
from nanprobe.incident.workers import Worker, read_workers

ANSWER_SECONDS = 5.0  # a worker looks for orders four times a second
WHERE = "The server's log line 'nanprobe: tracing is on' names its folder."


def incident_folder(path: Path | None) -> Path:
    if path is not None and not os.path.isdir(path):  # noqa: PTH112 - Path's may raise
        raise IncidentError(f"{path} does not exist, or is not a folder. {WHERE}")
    return path or settings.load().dir


def workers_in(directory: Path, *, tell_skipped: bool = False) -> list[Worker]:
    workers, skipped = read_workers(directory)
    for reason in skipped if tell_skipped else ():
        common.note(f"Skipped: {reason}")
    return workers


def watch(
    directory: Path, asked: list[Worker], seconds: float, is_over: Callable[[list[Worker]], bool]
) -> list[Worker]:
    """Read these workers' heartbeats until `is_over`, or the time is. Returns the latest."""
    deadline, latest = time.monotonic() + seconds, {each.id: each for each in asked}
    while True:
        latest |= {each.id: each for each in workers_in(directory) if each.id in latest}
        if is_over(workers := list(latest.values())) or time.monotonic() > deadline:
            return workers
        time.sleep(0.1)
