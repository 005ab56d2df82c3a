"""`nanprobe show`."""

from pathlib import Path

import click

from nanprobe.cli import common
from nanprobe.reports import data, terminal


@click.command()
@common.path_argument
@common.json_option
def show(path: Path | None, as_json: bool) -> None:
    """Say what broke, where, and for which requests."""
    event = common.load_earliest(path)
    if as_json:
        common.print_json(data.event_object(event))
    else:
        terminal.print_event(event)
