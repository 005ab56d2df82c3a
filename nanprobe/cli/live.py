"""The commands for running workers: `status`, `pause` and `resume`."""

import os
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from nanprobe import settings
from nanprobe.cli import common
from nanprobe.errors import IncidentError
from nanprobe.incident.ids import is_id
from nanprobe.incident.orders import read_orders, set_paused
from nanprobe.incident.workers import Worker, WorkerState, read_workers
from nanprobe.reports import terminal
from nanprobe.reports.terminal.status import print_status

_INTERNAL = ("exposure", "answers", "is_writing")
ANSWER_SECONDS = 5.0  # a worker looks for orders four times a second
WHERE = "The server's log line 'nanprobe: tracing is on' names its folder."


@click.command()
@common.folder_argument
@click.option("--all", "show_all", is_flag=True, help="Also list the workers of earlier runs.")
@common.json_option
@click.option("--prometheus", is_flag=True, help="Print the metrics, in Prometheus's text format.")
@click.option(
    "--check", is_flag=True, help="Exit 1 if a worker is blind or poisoned, or none runs."
)
def status(path: Path | None, show_all: bool, as_json: bool, prometheus: bool, check: bool) -> None:
    """Show the workers that write to an incident folder."""
    if prometheus and (show_all or as_json or check):
        other = "--all" if show_all else "--json" if as_json else "--check"
        raise click.UsageError(f"--prometheus does not go with {other}. Leave one of them out.")
    directory, now = incident_folder(path), time.time()
    workers = workers_in(directory, tell_skipped=True)
    if prometheus:
        from nanprobe.incident.metrics import as_text  # its client would slow every command

        click.echo(as_text(workers, now), nl=False)
        return
    workers = [each for each in workers if show_all or each.is_listed(now)]
    try:
        is_paused = read_orders(directory).is_paused
    except OSError:
        is_paused = any(each.state_at(now) == WorkerState.PAUSED for each in workers)
    if as_json:
        objects = [_worker_object(each, now) for each in workers]
        common.print_json({"path": str(directory), "paused": is_paused, "workers": objects})
    else:
        print_status(directory, workers, is_paused, now)
    if check and (problem := _why_unready(workers, now)):
        common.note(f"Not ready: {problem}.")
        raise SystemExit(1)


def _why_unready(workers: list[Worker], now: float) -> str:
    """Say what fails `--check`. With `server_id` set, other servers in the folder do not count."""
    own = settings.load().server_id
    running = [each for each in workers if each.is_running(now) and own in ("", each.server_id)]
    for worker in running:
        if worker.state == WorkerState.BLIND:
            return f"rank {worker.rank} is blind"
        if worker.is_poisoned(now):
            return f"rank {worker.rank} is reading poisoned KV blocks"
    return "" if running else f"no worker{f' of the server {own}' if own else ''} is running"


def _worker_object(worker: Worker, now: float) -> dict[str, Any]:
    found = asdict(worker) | {"state": worker.state_at(now), "poisoned": worker.is_poisoned(now)}
    return {key: value for key, value in found.items() if key not in _INTERNAL}


@click.command()
@common.folder_argument
@common.json_option
def pause(path: Path | None, as_json: bool) -> None:
    """Stop tracing in every worker that uses an incident folder.

    It holds until `nanprobe resume`, across restarts too.
    """
    _order(path, as_json, is_paused=True)


@click.command()
@common.folder_argument
@common.json_option
def resume(path: Path | None, as_json: bool) -> None:
    """Start tracing again after `nanprobe pause`."""
    _order(path, as_json, is_paused=False)


def _order(path: Path | None, as_json: bool, *, is_paused: bool) -> None:
    directory, now = incident_folder(path), time.time()
    if not directory.is_dir():
        raise IncidentError(f"{directory} does not exist, so no worker uses it. {WHERE}")
    set_paused(directory, is_paused)
    asked = [
        each
        for each in workers_in(directory)
        if each.state_at(now) in (WorkerState.ARMED, WorkerState.PAUSED, WorkerState.STARTING)
    ]
    wanted = WorkerState.PAUSED if is_paused else WorkerState.ARMED
    workers = watch(
        directory, asked, ANSWER_SECONDS, lambda found: all(w.state == wanted for w in found)
    )
    confirmed = sum(each.state == wanted for each in workers)
    if as_json:
        common.print_json({"paused": is_paused, "workers": len(workers), "confirmed": confirmed})
    elif not workers:
        terminal.line(
            f"No worker has a heartbeat in {directory}. Any that uses it will be {wanted}."
        )
    else:
        terminal.line(f"{confirmed} of {len(workers)} workers confirmed that they are {wanted}.")
        if confirmed < len(workers):
            terminal.line("The others have not answered yet. See nanprobe status.")


def incident_folder(path: Path | None) -> Path:
    if path is not None and is_id(path):  # its workers are those that write beside it
        return common.find_by_id(path).origin.path.parent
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
    """Poll these workers' heartbeats until `is_over` or the deadline, and return the latest."""
    deadline, latest = time.monotonic() + seconds, {each.id: each for each in asked}
    while True:
        latest |= {each.id: each for each in workers_in(directory) if each.id in latest}
        if is_over(workers := list(latest.values())) or time.monotonic() > deadline:
            return workers
        time.sleep(0.1)
