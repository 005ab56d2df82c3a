"""The commands that read records: `list`, `show` and `triage`."""

from datetime import datetime
from pathlib import Path

import click

from nanprobe import settings
from nanprobe.cli import common
from nanprobe.cli.since import parse_since
from nanprobe.incident.ids import is_id
from nanprobe.incident.ranks import latest
from nanprobe.reports.terminal import incidents
from nanprobe.text import printable


@click.command("list")
@common.folder_argument
@click.option(
    "--since",
    type=parse_since,
    metavar="WHEN",
    help="Only those that have struck since then: 15m, 2h, 1d, or a time in UTC.",
)
@common.json_option
def list_command(path: Path | None, since: datetime | None, as_json: bool) -> None:
    """List incidents, ranks merged, oldest first."""
    path, found = common.load_events(path)
    events = [each for each in found if since is None or each.last_hit >= since]
    if as_json:
        common.print_json([incidents.event_object(event) for event in events])
    elif events:
        incidents.print_events(events)
    elif found and since:
        last = incidents.readable_time(latest(found).last_hit)
        click.echo(
            f"No incident in {printable(path)} has struck since {incidents.readable_time(since)}. "
            f"The last did at {last}."
        )
    else:
        click.echo(f"No incidents in {printable(path)}: {common.NOTHING_SEEN}.")


@click.command()
@common.path_argument
@common.json_option
def show(path: Path | None, as_json: bool) -> None:
    """Say what broke, where, and for which requests."""
    event = common.load_earliest(path)
    if as_json:
        common.print_json(incidents.event_object(event))
    else:
        incidents.print_event(event)


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@common.json_option
def triage(paths: tuple[Path, ...], as_json: bool) -> None:
    """Group many incidents, and say what sets each group apart from healthy traffic.

    Give each host's whole incident folder, also where it holds no incident: its workers'
    healthy counts are the baseline.
    """
    from nanprobe import triage as patterns
    from nanprobe.reports.terminal import triage as report
    from nanprobe.triage.fleet import gather_sources

    click.get_current_context().with_resource(common.collector_paused())
    named = [each for path in paths for each in _paths_of(path)]
    # The default folder is missing until a server has used it.
    found, heartbeats = gather_sources(named or filter(Path.exists, [settings.load().dir]))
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


def _paths_of(path: Path) -> list[Path]:
    return [each.path for each in common.find_by_id(path).members] if is_id(path) else [path]
