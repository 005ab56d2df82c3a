"""An incident's file names, and how a file appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from nanprobe.incident.record import Record

RECORD = "incident.json"
SNAPSHOT = "snapshot.safetensors"
TIMELINE = "timeline.h5"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True, mode: int = 0o600) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds.

    By default it is private, since activations can reveal prompts, and survives a power cut.
    """
    temporary = path.with_name(f".{path.name}.part")
    try:
        yield temporary
        temporary.chmod(mode)
        if durable:
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_record(folder: Path, record: Record) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(folder / RECORD) as temporary:
        temporary.write_text(record.to_json(), encoding="utf-8")
