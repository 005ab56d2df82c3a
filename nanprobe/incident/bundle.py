"""A bundle's manifest. docs/reference/format.md specifies the format, and `reports` writes it."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import damaged, decode, parse_json, too_new
from nanprobe.incident.streams import Stream

T = TypeVar("T")
BUNDLE_VERSION = 1
MANIFEST = "nanprobe-bundle.json"
ANALYSIS = "analysis.json"  # beside the origin's record
MAX_JSON_BYTES = 16 << 20


@dataclass(frozen=True)
class _Versioned:
    format_version: int


@dataclass(frozen=True)
class Manifest:
    """The list of a bundle's files. Keys may be added, but never removed or redefined."""

    format_version: int
    origin: str  # the id of the incident that the reports are about
    files: list[str]  # all that the incidents' folders hold, from the manifest's folder


def read_versioned(kind: type[T], stream: Stream) -> T:
    """Read a bundle's manifest or analysis, and refuse one of a newer format."""
    where = str(stream.path)
    data = parse_json(stream.read_all(MAX_JSON_BYTES), where)
    version = decode(_Versioned, data, where).format_version
    if version > BUNDLE_VERSION:
        raise too_new(where, version, BUNDLE_VERSION)
    if version < 1:
        raise damaged(where, f"there is no format version {version}")
    return decode(kind, data, where)


def check_manifest(stream: Stream, members: Container[Path]) -> None:
    for name in read_versioned(Manifest, stream).files:
        if (path := stream.path.parent / name) not in members:
            raise IncidentError(
                f"{str(path)[:1000]} is missing from its bundle. Ask for the bundle again, or "
                "unzip it and give the folder to read what is left."
            )
