"""The header of a snapshot file, which needs no torch.

The safetensors library reads only files on disk, and a snapshot may lie in a bundle.
"""

import json
from dataclasses import asdict, dataclass

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import damaged, decode, parse_json
from nanprobe.incident.record import Record, parse_record
from nanprobe.incident.streams import Stream

RECORD_KEY = "nanprobe.record"
SNAPSHOT_KEY = "nanprobe.snapshot"
_MAX_HEADER_BYTES = 32 << 20
_LENGTH_BYTES = 8
_GIVE = "Give an incident's folder, the snapshot.safetensors in it, or a bundle."


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: list[int]
    data_offsets: list[int]


@dataclass(frozen=True)
class Header:
    record: Record
    index: str  # JSON that says how to view the storages
    storages: dict[str, int]  # their sizes, in the order in which they follow


def header_bytes(header: Header) -> bytes:
    metadata = {RECORD_KEY: header.record.to_json(), SNAPSHOT_KEY: header.index}
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, size in header.storages.items():
        entries[name] = asdict(_Entry("U8", [size], [end, end := end + size]))
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns what follows
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_header(stream: Stream) -> Header:
    """Read and check the header, and leave the stream at the first tensor's bytes."""
    where = str(stream.path)
    length = _header_length(stream)
    entries = parse_json(stream.read(length), where)
    metadata = entries.pop("__metadata__", None) if isinstance(entries, dict) else None
    if not isinstance(metadata, dict) or not {RECORD_KEY, SNAPSHOT_KEY} <= metadata.keys():
        raise IncidentError(f"{where} is a safetensors file, but not one of nanprobe's. {_GIVE}")
    texts = decode(dict[str, str], metadata, where)
    record = parse_record(texts[RECORD_KEY], where)
    storages, end = {}, 0
    found = decode(dict[str, _Entry], entries, where)
    for name, entry in sorted(found.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype != "U8" or len(entry.shape) != 1 or (size := entry.shape[0]) < 0:
            raise damaged(where, f"{name[:80]} is not stored as flat bytes")
        if entry.data_offsets != [end, end + size]:
            raise damaged(where, f"the size of {name[:80]} disagrees with its place in the file")
        storages[name], end = size, end + size
    if (expected := _LENGTH_BYTES + length + end) != stream.size:
        raise _no_snapshot(stream, f"it has {stream.size:,} bytes, and should have {expected:,}")
    return Header(record, texts[SNAPSHOT_KEY], storages)


def _header_length(stream: Stream) -> int:
    if stream.size < _LENGTH_BYTES:
        raise _no_snapshot(stream, "it is too short" if stream.size else "it is empty")
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    if not 0 < length < 1 << 32:
        raise _no_snapshot(stream, "it does not begin as a safetensors file does")
    if length > stream.size - _LENGTH_BYTES:
        raise _no_snapshot(stream, "it ends inside its header")
    if length > _MAX_HEADER_BYTES:
        raise _no_snapshot(stream, f"its header is over {_MAX_HEADER_BYTES >> 20} MiB")
    return length


def _no_snapshot(stream: Stream, problem: str) -> IncidentError:
    return IncidentError(
        f"{stream.path} cannot be read as a snapshot: {problem}. {_GIVE} "
        "Copy it again if it was cut short."
    )
