"""What the commands share: the PATH argument and JSON output."""

import contextlib
import gc
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import click

from nanprobe import settings
from nanprobe.errors import IncidentError, NanprobeError
from nanprobe.incident.ids import event_with_id, is_id
from nanprobe.incident.ranks import Event, earliest, latest, merge_ranks, seconds
from nanprobe.incident.store import Found, Incident, find_incidents
from nanprobe.text import counted, printable

_Command = TypeVar("_Command", bound=Callable[..., object])
_LATEST = "nanprobe.latest"
folder_argument = click.argument("path", required=False, type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force_option = click.option("--force", is_flag=True, help="Overwrite the output file.")
_NEAR = 5  # seconds
NOTHING_SEEN = "no non-finite value was recorded at the watched sites"


def path_argument(command: _Command) -> _Command:
    """Add PATH and --latest to a command that takes one incident, from `load_earliest`."""
    latest_option = click.option(
        "--latest",
        is_flag=True,
        expose_value=False,
        callback=lambda context, _, value: context.meta.update({_LATEST: value}),
        help="Of several incidents, take the one that struck last, and not the earliest.",
    )
    return folder_argument(latest_option(command))


def note(text: str) -> None:
    """Print a remark on stderr, so that stdout holds only the result."""
    click.echo(printable(text), err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def refuse_overwrite(output: Path, force: bool) -> None:
    """Check that `output` can be written. Call it before the work, so that none is wasted."""
    if os.path.isdir(output):  # noqa: PTH112 - Path's raises without permission
        raise NanprobeError(f"{output} is a folder. Give the path of a file.")
    if os.path.lexists(output) and not force:
        raise NanprobeError(f"{output} exists. Choose another name, or pass --force to replace it.")
    if not os.access(output.parent, os.W_OK):
        raise NanprobeError(f"{output.parent} is not a writable folder. Choose another path.")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection. Reading records makes millions of objects and frees none."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def load_events(path: Path | None) -> tuple[Path, list[Event]]:
    """Read what PATH names, and say where that was."""
    if path is not None and is_id(path):
        event = find_by_id(path)
        return event.origin.path, [event]
    folder = path or settings.load().dir
    found = _find(folder, may_be_absent=path is None)
    if found.skipped and not found.incidents:
        raise IncidentError(found.skipped[0])
    return folder, _merged(found)


def find_by_id(path: Path) -> Event:
    """Look for FOLDER/PART below FOLDER, and for PART in the default folder and right here."""
    is_bare = path.parent == Path()
    folder = settings.load().dir if is_bare else path.parent
    found = _find(folder, may_be_absent=is_bare)
    # Not below the current folder, which may be a whole home.
    for here in Path().glob("*-step*-rank*") if is_bare else ():
        with found.skipping():
            found.incidents += find_incidents(here).incidents
    return event_with_id(path, _merged(found), folder)


def _find(folder: Path, *, may_be_absent: bool) -> Found:
    if may_be_absent and not folder.exists():  # the default one, before any server has used it
        return Found()
    with collector_paused():
        return find_incidents(folder)


def _merged(found: Found) -> list[Event]:
    for reason in found.skipped:
        note(f"Skipped: {reason}")
    return merge_ranks(found.incidents)


def load_earliest(path: Path | None) -> Event:
    """Take the incident that PATH names. Of several, take the earliest, unless given --latest."""
    if path is not None and is_id(path):
        event = find_by_id(path)
        if path.name not in event.origin.record.id:
            note(f"That rank is not the origin, so taking {event.origin.path}.")
        return event
    path, events = load_events(path)
    if not events:
        raise IncidentError(
            f"{path} holds no incident: {NOTHING_SEEN}, or the server writes elsewhere. "
            "Its log line 'nanprobe: tracing is on' names the folder."
        )
    wants_latest = click.get_current_context().meta.get(_LATEST)
    event = (latest if wants_latest else earliest)(events)
    if event.origin.path == path and path.is_dir():
        return _with_other_ranks(event)
    among = f"{counted(len(events), 'incident')} in {path}"
    if len(events) == 1:
        if path.is_dir():
            note(f"Taking the only incident in {path}.")
    elif wants_latest:
        note(f"Taking the one that struck last, of {among}.")
    else:
        note(f"Taking the earliest origin of {among}. --latest takes the one that struck last.")
    return event


def _with_other_ranks(event: Event) -> Event:
    """Add the related folders beside this one: it may be only a victim's, or a reader's."""
    own = event.origin
    found = _beside(own)
    if writer := next((each for each in found if each.record.id == own.record.written_by), None):
        found += _beside(writer)
    others = [each for each in found if each.record.id != own.record.id]
    merged = next(each for each in merge_ranks([own, *others]) if own in each.members)
    if merged.origin is not own:
        note(f"Rank {own.record.origin.rank} is not the origin, so taking {merged.origin.path}.")
    return merged


def _beside(incident: Incident) -> list[Incident]:
    """Read the incidents of the same step, of about the same time, and of the writer."""
    record, found = incident.record, []
    # A folder's name starts with its time. Replicas share that, and no step number.
    times = (time.gmtime(seconds(record.time) + gap) for gap in range(-_NEAR, _NEAR + 1))
    stamps = tuple(time.strftime("%Y%m%dT%H%M%SZ", each) for each in times)
    for folder in incident.path.absolute().parent.glob("*-step*-rank*"):
        name = folder.name
        if name.startswith(stamps) or f"-step{record.step}-" in name or name == record.written_by:
            with contextlib.suppress(IncidentError):
                found += find_incidents(folder).incidents
    return found
