"""`nanprobe status`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from nanprobe.cli import common, live
from nanprobe.incident.orders import read_orders
from nanprobe.incident.workers import Worker
from nanprobe.reports.status import print_status

_INTERNAL = ("exposure", "answers", "is_writing")


@click.command()
@common.path_argument
@click.option("--all", "show_all", is_flag=True, help="Also list the workers of earlier runs.")
@common.json_option
@click.option("--prometheus", is_flag=True, help="Print the metrics, in Prometheus's text format.")
def status(path: Path | None, show_all: bool, as_json: bool, prometheus: bool) -> None:
    """Show the workers that write to an incident folder."""
    if prometheus and (show_all or as_json):
        other = "--all" if show_all else "--json"
        raise click.UsageError(f"--prometheus does not go with {other}. Leave one of them out.")
    directory, now = live.incident_folder(path), time.time()
    workers = live.workers_in(directory, tell_skipped=True)
    if prometheus:
        from nanprobe.reports.prometheus import render  # its client would slow every command

        click.echo(render(workers, now), nl=False)
        return
    workers = [each for each in workers if show_all or each.is_listed(now)]
    try:
        is_paused = read_orders(directory).is_paused
    except OSError:
        is_paused = any(each.state_at(now) == "paused" for each in workers)
    if as_json:
        objects = [_worker_object(each, now) for each in workers]
        common.print_json({"path": str(directory), "paused": is_paused, "workers": objects})
    else:
        print_status(directory, workers, is_paused, now)


def _worker_object(worker: Worker, now: float) -> dict[str, Any]:
    found = asdict(worker) | {"state": worker.state_at(now)}
    return {key: value for key, value in found.items() if key not in _INTERNAL}
