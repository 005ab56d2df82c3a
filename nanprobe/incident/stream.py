"""Reads a stranger's file: never a pipe or a device, and never more than was asked for."""

import contextlib
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import damaged

# All that zipfile is known to raise on damaged bytes.
ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


@dataclass(frozen=True)
class Stream:
    path: Path
    size: int
    file: IO[bytes]

    def read(self, count: int) -> bytes:
        """Exactly that many bytes."""
        try:
            data = self.file.read(count)
        except ZIP_ERRORS as error:
            raise damaged(self.path, str(error) or "it is cut short") from None
        if len(data) < count:
            raise damaged(self.path, "it is cut short")
        return data

    def read_all(self, limit: int) -> bytes:
        if self.size > limit:
            raise IncidentError(
                f"{self.path} is over {limit >> 20:,} MiB, far more than nanprobe writes to such "
                "a file. Copy it again from where it was made."
            )
        return self.read(self.size)


@contextlib.contextmanager
def open_on_disk(path: Path) -> Iterator[Stream]:
    try:
        # Looked at first, because merely opening a pipe can block, or wake its writer.
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise not_a_file(path)
        file = path.open("rb")
    except OSError as error:
        raise unreadable(error) from None
    with file:
        yield Stream(path, status.st_size, file)


def not_a_file(path: Path) -> IncidentError:
    return IncidentError(
        f"{path} is not a regular file. Save it to a file first, if it comes from a pipe."
    )


def unreadable(error: OSError) -> IncidentError:
    fix = "Check the path, and any link in it."
    if isinstance(error, PermissionError):
        fix = "Incidents are private to the server's user: run as that user, or copy them."
    name = os.fsdecode(error.filename or "The file")
    return IncidentError(f"{name} cannot be read ({error.strerror}). {fix}")
