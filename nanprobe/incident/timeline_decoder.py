"""A script that turns HDF5 on its input into numpy's format on its output.

The HDF5 library can loop for ever, crash or take gigabytes on a damaged file, and nothing in the
same process can stop it. So it reads in a process of its own, with limits, and from memory.
"""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

_MAX_OBJECTS = 1000
_MAX_TEXT_BYTES = 64 << 20  # in all, with each string padded to the longest of its column
_FREE_MEMORY, _MEMORY_RATIO = 768 << 20, 4
_FREE_SECONDS, _BYTES_A_SECOND = 4, 16 << 20
_NAME = re.compile(r"\w{1,100}", re.ASCII)


class _RefusedError(Exception):
    """The file is refused. The message completes "It cannot be read as a timeline: "."""


def _convert(image: bytes, newest: int) -> dict[str, Any]:
    if not image:
        raise _RefusedError("it is empty")
    with h5py.File(io.BytesIO(image), "r") as file:
        version = file.attrs.get("format_version")
        if not isinstance(version, np.integer) or version < 1:
            raise _RefusedError("it is HDF5, but has no format_version, so it is not nanprobe's")
        columns: dict[str, Any] = {"format_version": version}
        if version > newest:
            return columns
        room, text_room = len(image), _MAX_TEXT_BYTES
        for name, data in _datasets(file):
            _check_storage(name, data)
            if (room := room - (data.nbytes or 0)) < 0:
                raise _RefusedError(f"{name} claims more bytes than the file has")
            if data.ndim == 1 and h5py.check_string_dtype(data.dtype):
                texts = data.asstr(errors="replace")[()]
                if (text_room := text_room - 4 * len(texts) * max(map(len, texts), default=0)) < 0:
                    raise _RefusedError(f"its text is over {_MAX_TEXT_BYTES >> 20} MiB")
                columns[name] = texts.astype(str)
            elif data.ndim and data.dtype.kind in "biuf":
                columns[name] = data[()]
        return columns


def _datasets(file: Any) -> Iterator[tuple[str, Any]]:
    """List the datasets in the root's groups, and skip whatever a later release adds."""
    for title, group in _children(file, _MAX_OBJECTS // 10):
        if isinstance(group, h5py.Group):
            for name, data in _children(group, _MAX_OBJECTS):
                if isinstance(data, h5py.Dataset):
                    yield f"{title}/{name}", data


def _children(group: Any, limit: int) -> Iterator[tuple[str, Any]]:
    if len(group) > limit:
        raise _RefusedError(f"a group has over {limit:,} members")
    for name in group:
        # A soft link may lead on to an external one.
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise _RefusedError(f"{name!r} is an external or soft link, which is never followed")
        if isinstance(name, str) and _NAME.fullmatch(name):
            yield name, group[name]


def _check_storage(name: str, data: Any) -> None:
    layout = data.id.get_create_plist()
    if layout.get_layout() == h5py.h5d.VIRTUAL:
        raise _RefusedError(f"{name} is a virtual dataset, which would read other files")
    if layout.get_external_count():
        raise _RefusedError(f"{name} has external storage, which would read other files")
    if layout.get_nfilters():
        raise _RefusedError(f"{name} is compressed, so it could expand to any size")


def _limit_self(size: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: _FREE_SECONDS + size // _BYTES_A_SECOND,
        resource.RLIMIT_DATA: _FREE_MEMORY + _MEMORY_RATIO * size,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError, OSError):  # a lower limit is in force already
            resource.setrlimit(kind, (limit, limit))


def _main() -> None:
    image = sys.stdin.buffer.read()
    _limit_self(len(image))
    try:
        np.savez(output := io.BytesIO(), **_convert(image, int(sys.argv[1])))
    except _RefusedError as error:
        sys.exit(str(error))
    except Exception as error:  # h5py has a different exception for each kind of damage
        sys.exit(f"it is cut short, damaged or not HDF5 ({error!r})")
    sys.stdout.buffer.write(output.getbuffer())


if __name__ == "__main__":
    _main()
