"""The `nanprobe` command. Commands import torch only once they need it."""

import importlib
import io
import pkgutil
import sys
from typing import Any

import click

import nanprobe
from nanprobe.errors import NanprobeError
from nanprobe.reports.text import printable


class _Commands(click.Group):
    """The one place where errors become exit codes."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NanprobeError as error:
            click.echo(f"Error: {printable(error)}", err=True)
            ctx.exit(2)


def _commands() -> list[click.Command]:
    """One file a command."""
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    found = (vars(importlib.import_module(name)).values() for name in names)
    return [each for values in found for each in values if isinstance(each, click.Command)]


@click.group(
    cls=_Commands,
    commands=_commands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(nanprobe.__version__, prog_name="nanprobe")
def main() -> None:
    """Read and replay the incidents that a server wrote under NANPROBE=1.

    PATH is an incident's folder, a snapshot file, or a folder of incidents. It defaults to the
    folder that the server would use with the same environment.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a request id may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
