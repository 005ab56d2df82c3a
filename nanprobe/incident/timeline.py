"""Reads and writes `timeline.h5`: the steps that led up to an incident."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from nanprobe.incident.decoding import damaged
from nanprobe.incident.files import replacing
from nanprobe.incident.record import FORMAT_VERSION

Table = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Timeline:
    """Each table maps a column's name to its values. docs/format.md lists the columns."""

    steps: Table
    sites: Table
    events: Table
    activity: Table  # each is steps by sites


def write_timeline(path: Path, timeline: Timeline) -> None:
    # Network file systems often refuse HDF5's lock, and nobody else knows the temporary name.
    with replacing(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for group, table in vars(timeline).items():
            for name, column in table.items():
                is_text = column.dtype.kind == "U"
                data = column.astype(h5py.string_dtype()) if is_text else column
                file.create_dataset(f"{group}/{name}", data=data)


def read_timeline(path: Path) -> Timeline:
    try:
        with h5py.File(path, "r", locking=False) as file:
            return Timeline(*(_table(file[name]) for name in Timeline.__dataclass_fields__))
    except (OSError, KeyError) as error:
        raise damaged(path, error) from None


def _table(group: Any) -> Table:
    return {
        name: data.asstr()[()].astype(str) if h5py.check_string_dtype(data.dtype) else data[()]
        for name, data in group.items()
    }
