"""Background threads that outlive their own failures, and a watch on those that use the disk."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nanprobe.errors import log, log_failure

_REVIVAL_SECONDS = 0.5
_HUNG_SECONDS = 30.0


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    """`run` is called again whenever it raises. A daemon, so it never keeps the server alive."""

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
    """A thread that is stuck in the kernel cannot say so. One that never opens a file can."""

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
