"""Keeps the serving thread's wait for the GIL short while a background thread has work."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SWITCH_SECONDS = 0.001  # Python's default lets a thread keep the GIL for 5 ms after it is wanted

_lock = threading.Lock()
_holders, _before = 0, 0.0


@contextlib.contextmanager
def handed_over_promptly() -> Iterator[None]:
    """The interval belongs to the whole process, so the last thread to leave puts it back."""
    global _holders, _before
    with _lock:
        _holders += 1
        if (current := sys.getswitchinterval()) > _SWITCH_SECONDS:
            _before = current
            sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders and _before:
                if sys.getswitchinterval() == _SWITCH_SECONDS:  # or the host has set its own since
                    # Python rounds down to microseconds.
                    sys.setswitchinterval(_before + 1e-7)
                _before = 0.0
