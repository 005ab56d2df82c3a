"""The `nanprobe` command. Commands import torch only once they need it."""

import io
import sys
from typing import Any

import click

import nanprobe
from nanprobe.cli.capture import capture
from nanprobe.cli.check import check
from nanprobe.cli.doctor import doctor
from nanprobe.cli.live import pause, resume, status
from nanprobe.cli.read import list_command, show, triage
from nanprobe.cli.replay import minimize, replay
from nanprobe.cli.report import report
from nanprobe.errors import NanprobeError
from nanprobe.text import printable

_OFFLINE = [list_command, show, check, triage, replay, minimize, report]
_LIVE = [status, pause, resume, capture, doctor]


class _Commands(click.Group):
    """The one place where errors become exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, not of the alphabet

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NanprobeError as error:
            click.echo(f"Error: {printable(error)}", err=True)
            ctx.exit(2)


@click.group(
    cls=_Commands,
    commands=[*_OFFLINE, *_LIVE],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(nanprobe.__version__, prog_name="nanprobe")
def main() -> None:
    """Read, replay and report the incidents that a server wrote under NANPROBE=1.

    PATH is an incident's folder, a snapshot file, a bundle, or a folder of incidents. It defaults
    to the folder that the server would use with the same environment. It may also be an
    incident's id in that folder, or a unique part of the id. For another folder, give FOLDER/ID.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a request id may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
