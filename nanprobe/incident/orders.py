"""Orders from the command line to running workers. They travel as files, so no port is opened."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import decode, parse_json
from nanprobe.incident.files import replacing
from nanprobe.incident.streams import open_on_disk

_ORDERS = ".orders"
_PAUSED = "paused"
_CAPTURE = ".capture"
_MOST_CAPTURES = 16
_MAX_BYTES = 1 << 16
_CLOCK_SKEW_SECONDS = 300


@dataclass(frozen=True)
class CaptureOrder:
    site: str
    workers: list[str]  # by id, so that one that starts later passes over it
    expires: int  # for when the command was killed, and could not withdraw it


@dataclass(frozen=True)
class Orders:
    is_paused: bool = False
    captures: dict[str, CaptureOrder] = field(default_factory=dict)  # by token


def read_orders(directory: Path) -> Orders:
    """Read the pending orders. Raises OSError if the folder is there and cannot be read."""
    try:
        paths = sorted((directory / _ORDERS).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return Orders()
    captures: dict[str, CaptureOrder] = {}
    for path in [each for each in paths if each.suffix == _CAPTURE]:
        with contextlib.suppress(IncidentError), open_on_disk(path) as stream:
            order = decode(CaptureOrder, parse_json(stream.read_all(_MAX_BYTES), ""), "")
            if order.expires > time.time() and len(captures) < _MOST_CAPTURES:
                captures[path.stem] = order
    return Orders(any(path.name == _PAUSED for path in paths), captures)


def set_paused(directory: Path, is_paused: bool) -> None:
    with _writing(directory) as folder:
        if is_paused:
            (folder / _PAUSED).touch()
        else:
            (folder / _PAUSED).unlink(missing_ok=True)


@contextlib.contextmanager
def capture_order(directory: Path, site: str, workers: list[str], seconds: float) -> Iterator[str]:
    """Ask for a capture until the block ends, and yield the token that workers answer with."""
    token = secrets.token_hex(6)
    order = CaptureOrder(site, workers, int(time.time() + seconds) + _CLOCK_SKEW_SECONDS)
    # The incident folder keeps others out, and root's order must reach another user's worker.
    with (
        _writing(directory) as folder,
        replacing(path := folder / f"{token}{_CAPTURE}", mode=0o644) as temporary,
    ):
        temporary.write_text(json.dumps(asdict(order)), encoding="utf-8")
    try:
        yield token
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def _writing(directory: Path) -> Iterator[Path]:
    folder = directory / _ORDERS
    try:
        if not folder.is_dir():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        yield folder
    except OSError as error:
        raise IncidentError(
            f"{directory} cannot be written ({error.strerror}). "
            "Give the folder that NANPROBE_DIR names, and run as the server's user."
        ) from None
