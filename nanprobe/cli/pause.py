"""`nanprobe pause` and `nanprobe resume`."""

import time
from pathlib import Path

import click

from nanprobe.cli import common, live
from nanprobe.errors import IncidentError
from nanprobe.incident.orders import set_paused
from nanprobe.reports import console


@click.command()
@common.path_argument
@common.json_option
def pause(path: Path | None, as_json: bool) -> None:
    """Stop tracing in every worker that uses an incident folder.

    It holds until `nanprobe resume`, across restarts too.
    """
    _order(path, as_json, is_paused=True)


@click.command()
@common.path_argument
@common.json_option
def resume(path: Path | None, as_json: bool) -> None:
    """Start tracing again after `nanprobe pause`."""
    _order(path, as_json, is_paused=False)


def _order(path: Path | None, as_json: bool, *, is_paused: bool) -> None:
    directory, now = live.incident_folder(path), time.time()
    if not directory.is_dir():
        raise IncidentError(f"{directory} does not exist, so no worker uses it. {live.WHERE}")
    set_paused(directory, is_paused)
    asked = [
        each
        for each in live.workers_in(directory)
        if each.state_at(now) in ("armed", "paused", "starting")
    ]
    wanted = "paused" if is_paused else "armed"
    workers = live.watch(
        directory, asked, live.ANSWER_SECONDS, lambda found: all(w.state == wanted for w in found)
    )
    confirmed = sum(each.state == wanted for each in workers)
    if as_json:
        common.print_json({"paused": is_paused, "workers": len(workers), "confirmed": confirmed})
    elif not workers:
        console.line(f"No worker is running in {directory}. One that starts will be {wanted}.")
    else:
        console.line(f"{confirmed} of {len(workers)} workers confirmed that they are {wanted}.")
        if confirmed < len(workers):
            console.line("The others have not answered yet. See nanprobe status.")
