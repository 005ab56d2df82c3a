"""`nanprobe check`."""

from pathlib import Path

import click

from nanprobe import settings
from nanprobe.cli import common
from nanprobe.errors import IncidentError, NanprobeError
from nanprobe.incident.ranks import Event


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
