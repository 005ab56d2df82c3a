"""Opens a snapshot file as far as its metadata, which needs no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nanprobe.errors import IncidentError
from nanprobe.incident.record import Record, parse_record

RECORD_KEY = "nanprobe.record"
SNAPSHOT_KEY = "nanprobe.snapshot"


@contextlib.contextmanager
def opened(path: Path, framework: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the open file and its metadata."""
    try:
        with safe_open(path, framework) as file:
            metadata = file.metadata() or {}
            if not {RECORD_KEY, SNAPSHOT_KEY} <= metadata.keys():
                raise IncidentError(
                    f"{path} is a safetensors file, but not one of nanprobe's. "
                    "Give an incident's folder, or the snapshot.safetensors in it."
                )
            yield file, metadata
    except (SafetensorError, OSError) as error:
        raise IncidentError(
            f"{path} cannot be read as a snapshot ({error}). Give an incident's folder or the "
            "snapshot.safetensors in it, and copy it again if it was cut short."
        ) from None


def embedded_record(path: Path) -> Record:
    with opened(path, "numpy") as (_, metadata):
        return parse_record(metadata[RECORD_KEY], str(path))
