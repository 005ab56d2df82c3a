"""Reads a zip in place. Nothing is extracted: a member's path is the zip's, then its name."""

import contextlib
import os
import re
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import damaged
from nanprobe.incident.stream import ZIP_ERRORS, Stream, open_on_disk

# A zip may always expand to these sizes, and beyond them by the ratio. JSON has a limit of its
# own, because it takes many times its size once it is parsed.
FREE_BYTES = 1 << 30
_FREE_JSON_BYTES = 16 << 20
_RATIO = 50
_ENCRYPTED = 0x1
# zipfile puts no bound on what one read of bzip2 or LZMA gives.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DISTRUST = "nanprobe writes no such zip. Ask for a new one, made by `nanprobe report`."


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
        """zipfile stops at a member's declared size, so one that lies gains nothing."""
        size = sum(m.file_size for path, m in self.members.items() if path.name.endswith(suffix))
        if size > (limit := max(free, _RATIO * packed)):
            raise IncidentError(
                f"{self.path} expands to {size >> 20:,} MiB{' of JSON' * bool(suffix)}, and the "
                f"limit for a zip of its size is {limit >> 20:,} MiB. "
                "If you trust it, unzip it and give the folder."
            )


def enclosing_file(path: Path) -> Path | None:
    """The file that stands where the path has a folder, which should be a zip."""
    # Path.is_file raises without permission.
    return next((parent for parent in path.parents if os.path.isfile(parent)), None)  # noqa: PTH113


@contextlib.contextmanager
def open_anywhere(path: Path) -> Iterator[Stream]:
    """A file on disk, or in a zip."""
    with open_on_disk(enclosing_file(path) or path) as stream:
        if stream.path == path:
            yield stream
        else:
            with Archive(stream).open(path) as member:
                yield member
