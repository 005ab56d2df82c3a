"""Reads and writes `timeline.h5`: the steps that led up to an incident."""

import io
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from nanprobe.errors import IncidentError
from nanprobe.incident import timeline_decoder
from nanprobe.incident.decoding import too_new
from nanprobe.incident.record import FORMAT_VERSION
from nanprobe.incident.streams import open_anywhere

Table = dict[str, NDArray[Any]]
_MAX_BYTES = 256 << 20
_WAIT_SECONDS = 120  # for a system on which the decoder cannot limit its own processor time
_INTEGER, _NUMBER, _TEXT = "iu", "iuf", "U"  # numpy's kinds
_REQUIRED = {
    "steps": {"step": _INTEGER, "time": _NUMBER},
    "sites": {"name": _TEXT, "kind": _TEXT, "layer": _INTEGER},
    "events": {"step": _INTEGER, "time": _NUMBER, "name": _TEXT, "detail": _TEXT},
    "activity": {"peak": _NUMBER, "order": _INTEGER},
}


@dataclass(frozen=True)
class Timeline:
    """Each table maps a column's name to its values. docs/reference/format.md lists the columns."""

    steps: Table
    sites: Table
    events: Table
    activity: Table  # each is steps by sites


def timeline_bytes(timeline: Timeline) -> bytes:
    """Build the file in memory, because h5py holds the GIL while it waits for a disk."""
    with h5py.File(image := io.BytesIO(), "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for group, table in vars(timeline).items():
            for name, column in table.items():
                is_text = column.dtype.kind == "U"
                data = column.astype(h5py.string_dtype()) if is_text else column
                file.create_dataset(f"{group}/{name}", data=data, track_times=False)
    return image.getvalue()


def read_timeline(path: Path) -> Timeline:
    """Read a timeline, which may be in a bundle."""
    with open_anywhere(path) as stream:
        image = stream.read_all(_MAX_BYTES)
    tables: dict[str, Table] = {group: {} for group in _REQUIRED}
    with np.load(io.BytesIO(_decode(path, image)), allow_pickle=False) as columns:
        if (version := int(columns["format_version"])) > FORMAT_VERSION:
            raise too_new(path, version, FORMAT_VERSION)
        for group, _, name in (key.partition("/") for key in columns):
            if group in tables:
                tables[group][name] = columns[f"{group}/{name}"]
    if problem := _problem(tables):
        raise _refusal(path, problem)
    return Timeline(**tables)


def _decode(path: Path, image: bytes) -> bytes:
    # As a script, so that it runs however nanprobe came to be importable.
    command = [sys.executable, "-P", timeline_decoder.__file__, str(FORMAT_VERSION)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves memory
    try:
        done = subprocess.run(
            command, input=image, capture_output=True, env=environment, timeout=_WAIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _refusal(path, "reading it did not end") from None
    if done.returncode < 0:
        raise _refusal(path, "the HDF5 library crashed or ran out of time on it")
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it is damaged"]
        raise _refusal(path, lines[-1][:300])
    return done.stdout


def _problem(tables: dict[str, Table]) -> str | None:
    for group, columns in _REQUIRED.items():
        for name, kinds in columns.items():
            if name not in tables[group]:
                return f"it lacks {group}/{name}"
            if tables[group][name].dtype.kind not in kinds:
                return f"{group}/{name} has the wrong type"
    lengths = {group: tables[group][next(iter(names))].size for group, names in _REQUIRED.items()}
    for group, columns in _REQUIRED.items():
        shape = (lengths["steps"], lengths["sites"]) if group == "activity" else (lengths[group],)
        for name in columns:
            if tables[group][name].shape != shape:
                return f"the size of {group}/{name} disagrees with the rest"
    return None


def _refusal(path: Path, problem: str) -> IncidentError:
    return IncidentError(
        f"{path} cannot be read as a timeline: {problem}. "
        "Copy it again, or remove it to go on without it."
    )
