"""Finds an incident by its id, or by a part of it, where a command takes a path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.ranks import Event
from nanprobe.text import counted, listed

# Made only of an id's characters, so that a mistyped path starts no search of its whole parent.
_PART = re.compile(r"[a-f]+|(?=.*\d)[\da-fTZstprnk-]+(minimized|random)?")
_CANDIDATES = 8


def is_id(path: Path) -> bool:
    """Whether this is PART or FOLDER/PART of an id. A path that exists never is."""
    return _PART.fullmatch(path.name) is not None and not os.path.lexists(path)


def event_with_id(path: Path, events: Sequence[Event], folder: Path) -> Event:
    """Pick the event that `path` names, by the id of any of its ranks. `folder` was searched."""
    members = [(each, event) for event in events for each in event.members]
    whole = [(x, event) for x, event in members if path.name == x.record.id or path == x.path]
    matches = whole or [(each, event) for each, event in members if path.name in each.record.id]
    found = {event: each.record.id for each, event in reversed(matches)}
    if not found:
        raise IncidentError(
            f"{path} does not exist, and no incident in {folder} has {path.name} in its id. "
            f"To look in another folder, give FOLDER/{path.name}, or set NANPROBE_DIR."
        )
    if len(found) > 1:
        raise IncidentError(
            f"{path.name} is part of the ids of {counted(len(found), 'incident')} in {folder}: "
            f"{listed(sorted(found.values()), _CANDIDATES)}. Give more of the id."
        )
    return next(iter(found))
