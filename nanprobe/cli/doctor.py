"""`nanprobe doctor`."""

from dataclasses import asdict

import click

from nanprobe.cli import common
from nanprobe.text import printable

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}


@click.command()
@common.json_option
def doctor(as_json: bool) -> None:
    """Test the probe on this machine's device, and check the set-up.

    Run it with the server's environment. Exits with 1 if a check fails.
    """
    from nanprobe.engines.doctor import run_checks

    checks = []
    for check in run_checks():
        checks.append(check)
        if not as_json:
            status = click.style(f"{check.status:<8}", fg=_COLOURS[check.status])
            click.echo(f"{status}{check.name:<13}{printable(check.detail)}")
    passed = all(check.status != "failed" for check in checks)
    if as_json:
        common.print_json({"ok": passed, "checks": [asdict(check) for check in checks]})
    click.get_current_context().exit(0 if passed else 1)
