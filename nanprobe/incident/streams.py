"""Opens a stranger's file, on disk or inside a zip, and never reads more than was asked for.

Nothing is extracted from a zip: a member's path is the zip's path, followed by the member's name.
Pipes and devices are refused.
"""

import contextlib
import os
import re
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
# A zip may always expand to these sizes, and beyond them by the ratio. JSON has a limit of its
# own, because it takes many times its size once it is parsed.
FREE_BYTES = 1 << 30
_FREE_JSON_BYTES = 16 << 20
_RATIO = 50
_ENCRYPTED = 0x1
# zipfile puts no bound on what one read of bzip2 or LZMA gives.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DISTRUST = "nanprobe writes no such zip. Ask for a new one, made by `nanprobe report`."


@dataclass(frozen=True)
class Stream:
    path: Path
    size: int
    file: IO[bytes]

    def read(self, count: int) -> bytes:
        """Read exactly `count` bytes."""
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


class Archive:
    def __init__(self, stream: Stream) -> None:
        self.path = stream.path
        try:
            self._zip = zipfile.ZipFile(stream.file)
        except ZIP_ERRORS as error:
            problem = f"it is cut short, or is no zip ({error})" if stream.size else "it is empty"
            raise damaged(self.path, problem) from None
        self.members: dict[Path, zipfile.ZipInfo] = {}
        for member in self._zip.infolist():
            self._add(member)
        self._check_expansion(stream.size, "", FREE_BYTES)
        self._check_expansion(stream.size, ".json", _FREE_JSON_BYTES)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[Stream]:
        if (member := self.members.get(path)) is None:
            raise IncidentError(f"{path} is not in the zip. Give the path of the zip itself.")
        if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
            raise IncidentError(
                f"{path} is encrypted, or packed with a method other than Deflate. "
                "Unzip it, and give the folder."
            )
        try:
            file = self._zip.open(member)
        except ZIP_ERRORS as error:
            raise damaged(path, error) from None
        with file:
            yield Stream(path, member.file_size, file)

    def _add(self, member: zipfile.ZipInfo) -> None:
        name = member.filename.replace("\\", "/")  # as some Windows tools write it
        is_link = stat.S_ISLNK(member.external_attr >> 16)
        if is_link or re.match(r"/.|[A-Za-z]:", name) or ".." in name.split("/"):
            raise IncidentError(
                f"{self.path} names a path outside itself, or a link: {name[:200]}. {_DISTRUST}"
            )
        if name.endswith("/") or (path := self.path / name) == self.path:
            return
        if self.members.setdefault(path, member) is not member:
            raise IncidentError(f"{self.path} holds {name[:200]} twice. {_DISTRUST}")

    def _check_expansion(self, packed: int, suffix: str, free: int) -> None:
        """Refuse a zip bomb. zipfile stops at a member's declared size, so a lie gains nothing."""
        size = sum(m.file_size for path, m in self.members.items() if path.name.endswith(suffix))
        if size > (limit := max(free, _RATIO * packed)):
            raise IncidentError(
                f"{self.path} expands to {size >> 20:,} MiB{' of JSON' if suffix else ''}, and the "
                f"limit for a zip of its size is {limit >> 20:,} MiB. "
                "If you trust it, unzip it and give the folder."
            )


def enclosing_file(path: Path) -> Path | None:
    """Find the file, presumably a zip, that stands where the path has a folder."""
    # Path.is_file raises without permission.
    return next((parent for parent in path.parents if os.path.isfile(parent)), None)  # noqa: PTH113


@contextlib.contextmanager
def open_anywhere(path: Path) -> Iterator[Stream]:
    """Open a file on disk, or in a zip."""
    with open_on_disk(enclosing_file(path) or path) as stream:
        if stream.path == path:
            yield stream
        else:
            with Archive(stream).open(path) as member:
                yield member
