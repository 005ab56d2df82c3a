"""Words for people: counts, lists and durations, and strangers' text made safe to print."""

from collections.abc import Iterable, Sequence

_RUNS_LISTED = 6
_UNITS = ((86_400, "day", 4), (3600, "hour", 2), (60, "minute", 2), (1, "second", 0))


def printable(text: object) -> str:
    """Escape control and direction characters. Request ids and model names come from users."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def clipped(text: object, length: int) -> str:
    """Make text printable, and cut it to this length."""
    shown = printable(str(text)[: length + 1])
    return shown if len(shown) <= length else shown[: length - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capitalized(text: str) -> str:
    """Raise the first letter. `str.capitalize` would also turn "KV" into "Kv"."""
    return text[:1].upper() + text[1:]


def magnitude(value: float) -> str:
    """Write a number for a sentence, such as 3.47 or 6,090, with an exponent only if it is huge."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def listed(items: Sequence[str], most: int) -> str:
    """Join the first few items, such as "a, b and 3 more"."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """List numbers briefly, such as "row 3" or "rows 0-2, 7"."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(
        f"{low}" if low == high else f"{low}-{high}" for low, high in runs[:_RUNS_LISTED]
    )
    more = f" and more ({len(ordered):,} in all)" if len(runs) > _RUNS_LISTED else ""
    return f"{noun}{'s' if len(ordered) > 1 else ''} {text}{more}"


def duration(seconds: float) -> str:
    """Put seconds into words, rounded down, such as "3 hours"."""
    size, unit = next((size, unit) for size, unit, least in _UNITS if seconds >= least * size)
    return counted(int(seconds // size), unit)
