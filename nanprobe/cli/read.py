"""The commands that read records: `list`, `show`, `check` and `triage`."""

from pathlib import Path

import click

from nanprobe import settings
from nanprobe.cli import common
from nanprobe.errors import IncidentError, NanprobeError
from nanprobe.incident.ranks import Event
from nanprobe.reports.terminal import incidents
from nanprobe.text import printable


@click.command("list")
@common.path_argument
@common.json_option
def list_command(path: Path | None, as_json: bool) -> None:
    """List incidents, ranks merged, oldest first."""
    path, events = common.load_events(path)
    if as_json:
        common.print_json([incidents.event_object(event) for event in events])
    elif events:
        incidents.print_events(events)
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
@click.argument("file", default="-", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--incidents",
    type=click.Path(path_type=Path),
    help="Where to look for the reply's incident. Default: the setting dir.",
)
@common.json_option
def check(file: str, incidents: Path | None, as_json: bool) -> None:
    """Say whether a reply or a log shows a numerical fault, and find its incident.

    FILE is JSON, JSON Lines, a stream, a server's log or a pasted fragment, from vLLM or SGLang.
    Without it, or for -, standard input is read.
    """
    from nanprobe.check import check as check_file
    from nanprobe.reports.terminal import check as report

    name = "Standard input" if file == "-" else file
    try:
        with click.open_file(file, "rb") as stream:
            if stream.isatty():
                common.note("Paste a reply or a log, then press Ctrl-D.")
            folder, events = _events(incidents)
            checked = check_file(stream, name, events)  # type: ignore[arg-type]
    except OSError as error:
        raise NanprobeError(
            f"{name} cannot be read ({error.strerror}). Give a file with a reply or a log."
        ) from None
    advice = report.advice(checked, folder, events)
    if as_json:
        common.print_json(report.check_object(checked, advice))
    else:
        report.print_check(checked, advice)


def _events(path: Path | None) -> tuple[Path, list[Event]]:
    try:
        return common.load_events(path)
    except IncidentError as error:
        if path:
            raise
        # The verdict needs no incidents, and the default folder may be another user's.
        common.note(f"Skipped: {error}")
        return settings.load().dir, []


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
