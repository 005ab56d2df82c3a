"""`nanprobe replay`."""

from dataclasses import asdict
from pathlib import Path

import click

from nanprobe.cli import common
from nanprobe.reports import terminal


@click.command()
@common.path_argument
@common.json_option
def replay(path: Path | None, as_json: bool) -> None:
    """Run the saved operands through a float32 reference, on the CPU."""
    incident = common.load_earliest(path).origin

    from rich.console import Console
    from rich.progress import Progress

    from nanprobe import replay as replayer
    from nanprobe.incident.snapshot_file import read_snapshot

    snapshot = read_snapshot(incident.snapshot_path) if incident.snapshot_path else None
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Running the reference", total=None)
        result = replayer.replay(
            incident.record,
            snapshot,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
    if as_json:
        common.print_json(asdict(result))
    else:
        terminal.print_replay(incident.record, result)
