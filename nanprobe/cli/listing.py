"""`nanprobe list`."""

from pathlib import Path

import click

from nanprobe.cli import common
from nanprobe.reports import data, terminal, text


@click.command("list")
@common.path_argument
@common.json_option
def list_command(path: Path | None, as_json: bool) -> None:
    """List incidents, ranks merged, oldest first."""
    path, events = common.load_events(path)
    if as_json:
        common.print_json([data.event_object(event) for event in events])
    elif events:
        terminal.print_events(events)
    else:
        click.echo(f"No incidents in {text.printable(path)}: {common.NOTHING_SEEN}.")
