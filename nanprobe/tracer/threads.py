"""Keeps background threads from dying, from holding the GIL and from flooding the log."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nanprobe.errors import log, log_failure
from nanprobe.tracer.ration import Ration

_REVIVAL_SECONDS = 0.5
_HUNG_SECONDS = 30.0
_SWITCH_SECONDS = 0.001  # Python's default lets a thread keep the GIL for 5 ms after it is wanted

_gil_lock = threading.Lock()
_holders, _before = 0, 0.0


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread that calls `run`, and calls it again whenever it raises."""

    def supervise() -> None:
        while True:
            try:
                return run()
            except BaseException:
                log_failure(f"the {name} thread, which now starts again,")
                time.sleep(_REVIVAL_SECONDS)

    thread = threading.Thread(target=supervise, name=f"nanprobe-{name}", daemon=True)
    thread.start()
    return thread


class DiskWatch:
    """Notices a hung disk, from a thread that opens no file. The stuck one cannot say so."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._since: dict[object, float] = {}
        self._is_reported = False

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self._since[key := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._since[key]

    def check(self, now: float) -> None:
        is_hung = now - min(self._since.copy().values(), default=now) > _HUNG_SECONDS
        if is_hung and not self._is_reported:
            log.error(
                "nanprobe: %s has not answered for %g s. Serving goes on, and incidents wait in "
                "memory until it does.",
                self._directory,
                _HUNG_SECONDS,
            )
        self._is_reported = is_hung


@contextlib.contextmanager
def short_gil_turns() -> Iterator[None]:
    """Shorten the GIL's switch interval. It is process-wide, so the last to leave restores it."""
    global _holders, _before
    with _gil_lock:
        _holders += 1
        if (current := sys.getswitchinterval()) > _SWITCH_SECONDS:
            _before = current
            sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _gil_lock:
            _holders -= 1
            if not _holders and _before:
                if sys.getswitchinterval() == _SWITCH_SECONDS:  # or the host has set its own since
                    # Python rounds down to microseconds.
                    sys.setswitchinterval(_before + 1e-7)
                _before = 0.0


class LogBudget:
    """Rate-limits one thread's log: a burst of lines, and then one in each interval."""

    def __init__(self, burst: int, interval: float) -> None:
        self._ration = Ration(burst, interval)
        self._held_back = 0

    def log(self, level: int, line: str) -> None:
        if not self._ration.take(time.monotonic()):
            self._held_back += 1
            return
        more = (
            f"({self._held_back} lines were left out before this one.) " if self._held_back else ""
        )
        self._held_back = 0
        log.log(level, "nanprobe: %s%s", more, line)
