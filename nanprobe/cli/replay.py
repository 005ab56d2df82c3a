"""The commands that run a snapshot again: `replay` and `minimize`."""

import traceback
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from safetensors import SafetensorError

from nanprobe.cli import common
from nanprobe.errors import NanprobeError
from nanprobe.incident.record import Record

if TYPE_CHECKING:
    from nanprobe.incident.snapshot import Snapshot

# As `git bisect run` reads them.
_CANNOT_RUN = 125
_STATUS = {"not_reproduced": 0, "reproduced": 1, "unavailable": _CANNOT_RUN}


@click.command()
@common.path_argument
@click.option(
    "--repeat",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Run the kernel N times, to tell a steady fault from a race.",
)
@click.option("--backend", metavar="NAME", help="Try this kernel too, on the same operands.")
@click.option(
    "--check",
    is_flag=True,
    help="Exit 1 if the kernel (or --backend) fails, 0 if not, and 125 if it cannot run.",
)
@click.option(
    "--script",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Also write a script and pytest test that runs the kernel without nanprobe.",
)
@common.force_option
@common.json_option
def replay(path: Path | None, check: bool, **options: Any) -> None:
    """Run the saved operands through a reference, the real kernel and what-ifs."""
    try:
        verdict = _replay(path, **options)
    except Exception as error:
        if isinstance(error, NanprobeError) or not check:
            raise
        traceback.print_exc()  # Python's own status, 1, would read as "reproduced"
        verdict = "unavailable"
    if check:
        raise SystemExit(_STATUS[verdict])


def _replay(
    path: Path | None,
    repeat: int,
    backend: str | None,
    script: Path | None,
    force: bool,
    as_json: bool,
) -> str:
    incident = common.load_earliest(path).origin

    from nanprobe import replay as replayer
    from nanprobe.incident.snapshot_file import read_snapshot
    from nanprobe.reports.terminal.replay import print_replay, progress_bar

    snapshot = read_snapshot(incident.snapshot_path) if incident.snapshot_path else None
    if script:  # first, since a kernel may take the process down
        _write_script(script, force, incident.record, snapshot, backend)
    with progress_bar("Replaying") as show:
        result = replayer.replay(incident.record, snapshot, show, repeat=repeat, backend=backend)
    if as_json:
        common.print_json(asdict(result))
    else:
        print_replay(incident.record, result)
    return (result.backend or result.native_details).verdict


def _write_script(
    path: Path, force: bool, record: Record, snapshot: "Snapshot | None", backend: str | None
) -> None:
    from nanprobe.replay.script import make_script, operands_path, write_script

    common.refuse_overwrite(path, force)
    if snapshot is None:
        raise NanprobeError("This incident has no snapshot, so no script can be written.")
    script, operands = make_script(record, snapshot, backend), operands_path(path)
    if script.operands is not None:
        common.refuse_overwrite(operands, force)
    try:
        write_script(path, record, script)
    except (OSError, SafetensorError) as error:
        raise NanprobeError(f"{path} or its operands cannot be written ({error}).") from None
    if script.operands is None:
        common.note(f"Wrote {path}. It makes its operands from seeds, and holds no user data.")
    else:
        common.note(f"Wrote {path}, and its operands to {operands}. They hold the snapshot's data.")
    if script.why_no_reference:
        common.note(f"It cannot compare with the reference, because {script.why_no_reference}.")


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
    from nanprobe.reports.terminal.replay import print_minimized, progress_bar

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
        print_minimized(record, result, output)
