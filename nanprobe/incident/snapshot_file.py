"""Reads and writes `snapshot.safetensors`.

safetensors refuses strided and aliased tensors, and making them contiguous would erase the very
faults that strides cause. So the file holds flat bytes, and its metadata says how to view them.
"""

import json
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from nanprobe.errors import IncidentError
from nanprobe.incident.container import Header, header_bytes, read_header
from nanprobe.incident.decoding import damaged, decode, parse_json
from nanprobe.incident.files import replacing
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.incident.streams import Stream, open_anywhere
from nanprobe.numerics.formats import DTYPES, dtype_name
from nanprobe.numerics.strides import overlapping, span, span_bytes, strided_view

_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}
# A stride of 0 lets a few bytes claim any size. Real broadcast operands stay far below these.
_FREE_ELEMENTS = 1 << 24
_BROADCAST_RATIO = 128  # elements for each byte
_MAX_BROADCAST_ELEMENTS = 1 << 28
_PIECE = 1 << 22  # bytes at a time


@dataclass(frozen=True)
class _View:
    storage: str
    offset: int  # bytes
    dtype: str
    shape: list[int]
    strides: list[int]
    role: str
    axis: str | None = None
    first_row: int = 0
    head: int | None = None
    source: Source | None = None
    masked: bool = False


@dataclass(frozen=True)
class _Index:
    operation: str
    tensors: dict[str, _View]
    live_rows: int
    bad_rows: list[int]
    row_base: int = 0
    omitted: list[str] = field(default_factory=list)
    scalars: dict[str, Any] = field(default_factory=dict)
    crc32: int | None = None  # of the storages, in order. The first release wrote none


def snapshot_size(snapshot: Snapshot) -> int:
    """Count the bytes of a snapshot's tensors, which are nearly all of its file."""
    return sum(map(len, _storages(snapshot)[0].values()))


def write_snapshot(path: Path, snapshot: Snapshot, record: Record) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(snapshot_pieces(snapshot, record))


def snapshot_pieces(snapshot: Snapshot, record: Record) -> Iterator[bytes | memoryview]:
    """Yield the file's bytes without a copy. safetensors' own writer copies under the GIL."""
    storages, places = _storages(snapshot)
    views = {name: _view_of(saved, *places[name]) for name, saved in snapshot.tensors.items()}
    checksum = _checksum(storages.values())
    index = _Index(tensors=views, crc32=checksum, **_shared(snapshot, Snapshot, "tensors"))
    # A scalar that is not finite, such as a broken scale, is written as a string.
    text = json.dumps(json.loads(json.dumps(asdict(index)), parse_constant=str))
    yield header_bytes(Header(record, text, {key: len(data) for key, data in storages.items()}))
    for data in storages.values():
        memory = data.cpu().numpy().data
        yield from (memory[start : start + _PIECE] for start in range(0, len(data), _PIECE))


def _checksum(storages: Iterable[torch.Tensor]) -> int:
    """Compute one CRC over all the bytes. zlib lets go of the GIL meanwhile."""
    checksum = 0
    for data in storages:
        checksum = zlib.crc32(data.cpu().numpy().data, checksum)
    return checksum


def _storages(snapshot: Snapshot) -> tuple[dict[str, torch.Tensor], dict[str, tuple[str, int]]]:
    """Flatten the tensors into bytes, and say where in those each tensor starts."""
    spans = {name: span_bytes(saved.tensor) for name, saved in snapshot.tensors.items()}
    ranges = {name: (data.data_ptr(), data.data_ptr() + len(data)) for name, data in spans.items()}
    storages: dict[str, torch.Tensor] = {}
    places: dict[str, tuple[str, int]] = {}
    for start, stop, names in overlapping(ranges):
        key, first = f"storage.{len(storages)}", spans[names[0]]
        lead = int(first.storage_offset()) % 8 if len(names) > 1 else 0  # aligns every dtype
        storages[key] = first.as_strided(
            (stop - start + lead,), (1,), first.storage_offset() - lead
        )
        places |= {name: (key, ranges[name][0] - start + lead) for name in names}
    return storages, places


def read_snapshot(path: Path) -> Snapshot:
    """Read a snapshot, which may be in a bundle. Sizes are checked before any allocation."""
    with open_anywhere(path) as stream:
        header = read_header(stream)
        index = decode(_Index, parse_json(header.index, str(path)), str(path))
        for name, view in index.tensors.items():
            if problem := _problem(view, header.storages.get(view.storage)):
                raise damaged(path, f"the tensor {name[:80]} {problem}")
        rows = (index.live_rows, index.row_base, *index.bad_rows)
        if not all(0 <= row < 1 << 40 for row in rows):
            raise damaged(path, "a row number is out of range")
        storages = {key: _read_storage(stream, size) for key, size in header.storages.items()}
    if index.crc32 is not None and index.crc32 != _checksum(storages.values()):
        raise damaged(path, "its tensors do not match their checksum")
    tensors = {}
    for name, view in index.tensors.items():
        data = storages[view.storage]
        tensor = strided_view(data, _DTYPES[view.dtype], view.shape, view.strides, view.offset)
        tensors[name] = Saved(tensor, **_shared(view, Saved, "tensor"))
    return Snapshot(tensors=tensors, **_shared(index, Snapshot, "tensors"))


def _read_storage(stream: Stream, size: int) -> torch.Tensor:
    try:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError:
        raise IncidentError(
            f"{stream.path} needs {stream.size >> 20:,} MiB of memory, which is not free. "
            "Open it on a larger machine."
        ) from None
    memory = data.numpy().data
    for start in range(0, size, _PIECE):
        memory[start : start + _PIECE] = stream.read(min(_PIECE, size - start))
    return data


def _view_of(saved: Saved, storage: str, offset: int) -> _View:
    tensor = saved.tensor
    geometry = dtype_name(tensor.dtype), list(tensor.shape), list(tensor.stride())
    return _View(storage, offset, *geometry, **_shared(saved, Saved, "tensor"))


def _shared(holder: object, kind: Any, but: str) -> dict[str, Any]:
    """Copy the fields that are the same in memory and in the file."""
    return {name: getattr(holder, name) for name in kind.__dataclass_fields__ if name != but}


def _problem(view: _View, stored: int | None) -> str | None:
    if view.dtype not in _DTYPES:
        return f"has the unknown dtype {view.dtype[:80]}"
    if stored is None:
        return f"lies in {view.storage[:80]}, which the file lacks"
    numbers = [view.offset, view.first_row, view.head or 0, *view.shape, *view.strides]
    if not 1 <= len(view.shape) == len(view.strides) <= 8:
        return "does not have one stride for each of 1 to 8 axes"
    if source := view.source:
        numbers += [source.storage_offset, source.address_mod_256, *source.shape, *source.strides]
        if not len(source.shape) == len(source.strides) <= 8:
            return "has a source without one stride for each axis"
    if not all(0 <= number < 1 << 48 for number in numbers):
        return "has a size, stride or offset out of range"
    width = _DTYPES[view.dtype].itemsize
    if view.offset % width or view.offset + span(view.shape, view.strides) * width > stored:
        return "does not lie within its storage"
    broadcast = min(max(_BROADCAST_RATIO * stored, _FREE_ELEMENTS), _MAX_BROADCAST_ELEMENTS)
    if math.prod(max(size, 1) for size in view.shape) > max(stored, broadcast):
        return "claims far more elements than its storage holds"
    return None
