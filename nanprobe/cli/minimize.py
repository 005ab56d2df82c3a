"""`nanprobe minimize`."""

from dataclasses import asdict
from pathlib import Path

import click

from nanprobe.cli import common
from nanprobe.errors import NanprobeError


@click.command()
@common.path_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="The snapshot file to write, such as small.safetensors.",
)
@click.option("--random", is_flag=True, help="Write random operands, and so no user data.")
@click.option(
    "--repeat",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Run the kernel N times in each trial, for a fault that comes and goes.",
)
@common.force_option
@common.json_option
def minimize(
    path: Path | None, output: Path, random: bool, repeat: int, force: bool, as_json: bool
) -> None:
    """Write the smallest snapshot that still fails."""
    incident = common.load_earliest(path).origin
    common.refuse_overwrite(output, force)
    if output.suffix.lower() in (".json", ".zip", ".h5"):
        raise NanprobeError(f"{output} would not open as a snapshot. End it with .safetensors.")
    if incident.snapshot_path is None:
        raise NanprobeError(f"{incident.path} has no snapshot, so there is nothing to minimise.")
    if output.resolve() == incident.snapshot_path.resolve():
        raise NanprobeError(f"{output} is the snapshot to be minimised. Choose another name.")

    from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
    from nanprobe.replay import minimize as minimizer
    from nanprobe.reports.replay import print_minimized, progress_bar

    snapshot = read_snapshot(incident.snapshot_path)
    with progress_bar("Minimising") as show:
        result, case, record = minimizer.minimize(
            incident.record, snapshot, lambda trials: show(trials, None), repeat, random
        )
    try:
        write_snapshot(output, case, record)
    except OSError as error:
        raise NanprobeError(f"{output} cannot be written ({error.strerror}).") from None
    if as_json:
        common.print_json({"output": str(output), **asdict(result)})
    else:
        print_minimized(result, output)
