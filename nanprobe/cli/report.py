"""`nanprobe report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from nanprobe.cli import common
from nanprobe.errors import NanprobeError
from nanprobe.incident.files import replacing
from nanprobe.operations import operation_of
from nanprobe.reports import terminal

if TYPE_CHECKING:
    from nanprobe.reports.report import Report

_FORMATS = {".md": "markdown", ".html": "html", ".htm": "html", ".zip": "bundle"}
_GITHUB_BYTES = 25_000_000


@click.command()
@common.path_argument
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="FILE.md for an issue, FILE.html for a page, or FILE.zip for both and the incident.",
)
@click.option("--tensors", is_flag=True, help="Put the snapshot in the zip. It can reveal prompts.")
@click.option("--no-replay", is_flag=True, help="Skip the replay, which may be slow or use a GPU.")
@common.force_option
@common.json_option
def report(
    path: Path | None, output: Path, tensors: bool, no_replay: bool, force: bool, as_json: bool
) -> None:
    """Write a bug report that holds no prompts, keys or host names."""
    if not (kind := _FORMATS.get(output.suffix.lower())):
        raise NanprobeError(f"{output} must end in .md, .html or .zip, which picks the format.")
    if tensors and kind != "bundle":
        raise NanprobeError("Only a zip can hold tensors. Give -o FILE.zip, or drop --tensors.")
    common.refuse_overwrite(output, force)
    event = common.load_earliest(path)
    if event.writer:
        common.note(f"That incident only read bad KV blocks, so taking {event.writer.origin.path}.")
        # The reader that was asked for comes first, since a report keeps only a few.
        event.writer.readers.sort(key=lambda each: each is not event)
        event = event.writer

    from nanprobe.reports.report import gather
    from nanprobe.reports.terminal.replay import progress_bar

    with progress_bar("Replaying") as progress:
        replaying = None if no_replay else progress
        gathered = gather(event, replaying, every_timeline=kind == "bundle", tensors=tensors)
    size = _write(kind, output, gathered)
    has_tensors = gathered.snapshot is not None
    if tensors:
        _warn(gathered, size)
    if as_json:
        written = {"id": event.origin.record.id, "output": str(output), "format": kind}
        common.print_json(written | {"bytes": size, "tensors": has_tensors})
    else:
        holds = f", {'with' if has_tensors else 'without'} tensors" if kind == "bundle" else ""
        terminal.line(f"Wrote {output} ({size:,} bytes{holds}).")


def _write(kind: str, output: Path, gathered: "Report") -> int:
    from nanprobe.reports.bundle import write_bundle
    from nanprobe.reports.markdown import render_markdown
    from nanprobe.reports.page import render_page

    try:
        with replacing(output) as temporary:
            if kind == "bundle":
                write_bundle(temporary, gathered)
            else:
                render = render_page if kind == "html" else render_markdown
                temporary.write_bytes(render(gathered).encode())
        return output.stat().st_size
    except OSError as error:
        raise NanprobeError(
            f"{output} cannot be written ({error.strerror}). Choose another path."
        ) from None


def _warn(gathered: "Report", size: int) -> None:
    if gathered.snapshot is None:
        common.note("This copy of the incident has no snapshot, so the bundle has no tensors.")
        return
    common.note(
        "Warning: the bundle holds activations, which can reveal prompts. "
        "Share it only with those who may read the prompts."
    )
    if note := operation_of(gathered.snapshot).replay.redaction_note:
        common.note(note)
    if size > _GITHUB_BYTES:
        common.note(
            f"At {size / 1e6:,.0f} MB it is over GitHub's 25 MB. Run `nanprobe minimize PATH -o "
            "small.safetensors`, and report that file instead."
        )
