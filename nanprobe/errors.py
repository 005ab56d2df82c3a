"""The errors that a user can fix, and the logging of those that must not reach the server."""

import logging
import sys

log = logging.getLogger("nanprobe")
_logged: set[str] = set()


class NanprobeError(Exception):
    """Bad usage or bad input. The CLI prints the message and exits with 2."""


class SettingsError(NanprobeError):
    """A setting is unknown, or has a value that it cannot take."""


class IncidentError(NanprobeError):
    """A path does not hold a readable incident."""


def log_failure(what: str) -> None:
    """Log the exception being handled, once for each `what`, since it may recur at every step."""
    if what not in _logged:
        _logged.add(what)
        log.exception("nanprobe: %s failed (%r). The model runs on.", what, sys.exception())


class UnavailableError(Exception):
    """The reference cannot run. The message completes "... because"."""
