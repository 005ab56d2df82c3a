"""The value of `--since`: how long ago, or when."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

import click

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AMOUNT = r"(\d+(?:\.\d+)?)([smhdw])"


def parse_since(text: str) -> datetime:
    """A time with no zone is in UTC, like every time that nanprobe prints."""
    with contextlib.suppress(ValueError, OverflowError):
        if re.fullmatch(f"(?:{_AMOUNT})+", text):
            spans = (timedelta(**{_UNITS[unit]: float(n)}) for n, unit in re.findall(_AMOUNT, text))
            return datetime.now(UTC) - sum(spans, timedelta())
        time = datetime.fromisoformat(text.removesuffix(" UTC"))
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    raise click.BadParameter(
        f"{text!r} is no duration or time. Give one such as 90s, 15m, 1h30m, 2d, 2026-03-01 or "
        "'2026-03-01 14:30'."
    )
