"""`python -m rig.offline --fault JSON -- -m nanprobe replay PATH`."""

import json
import tempfile

import click

from rig import Fault, RigError
from rig.offline import Offline


@click.command()
@click.option("--fault", "faults", multiple=True, metavar="JSON", help="The fields of a Fault.")
@click.option("--upstream", is_flag=True, help="Hide vLLM, and offer the kernels' own packages.")
@click.argument("command", nargs=-1, required=True)
def main(faults: tuple[str, ...], upstream: bool, command: tuple[str, ...]) -> None:
    """Run `python COMMAND` with CPU stand-ins for the CUDA kernels, and these faults in them."""
    try:
        planted = [Fault(**json.loads(each)) for each in faults]
    except (ValueError, TypeError) as error:
        raise click.BadParameter(str(error), param_hint="--fault") from None
    try:
        with tempfile.TemporaryDirectory() as folder, Offline(folder) as rig:
            done = rig.run(*command, faults=planted, upstream=upstream)
    except RigError as error:
        raise click.ClickException(str(error)) from None
    click.echo(done.stderr, err=True, nl=False)
    click.echo(done.stdout, nl=False)
    raise SystemExit(done.returncode)


if __name__ == "__main__":
    main()
