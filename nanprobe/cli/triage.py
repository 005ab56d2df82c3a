"""`nanprobe triage`."""

from pathlib import Path

import click

from nanprobe import settings
from nanprobe.cli import common


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@common.json_option
def triage(paths: tuple[Path, ...], as_json: bool) -> None:
    """Group many incidents, and say what sets each group apart from healthy traffic.

    Give each host's whole incident folder, also where it holds no incident: its workers'
    healthy counts are the baseline.
    """
    from nanprobe.reports import triage as report
    from nanprobe.triage import patterns
    from nanprobe.triage.sources import gather_sources

    click.get_current_context().with_resource(common.collector_paused())
    # The default folder is missing until a server has used it.
    found, heartbeats = gather_sources(paths or filter(Path.exists, [settings.load().dir]))
    for reason in found.skipped:
        common.note(f"Skipped: {reason}")
    result = patterns.triage(found.incidents, heartbeats)
    if as_json:
        common.print_json(report.triage_object(result, found.skipped))
    elif result.groups:
        report.print_triage(result)
    elif found.incidents:
        click.echo("Nothing to group: captures and minimised cases are left out.")
    else:
        click.echo(f"No incidents: {common.NOTHING_SEEN}.")
