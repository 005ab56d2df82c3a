"""Builds dataclasses from JSON that a stranger may have written."""

import json
import math
import re
from typing import Any, TypeVar

from nanprobe.errors import IncidentError

T = TypeVar("T")
_FIX = "Copy it again from where it was made."
_MAX_CONTAINERS = 500_000  # each takes 3 bytes in a file, and 60 or more in memory
_MAX_DEPTH = 32  # of a value that has no declared type
_TYPED_DEPTH = 4  # the most levels that lie above such a value


def parse_json(text: str | bytes, where: str) -> Any:
    """Parse JSON within limits. Bytes may be UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    if len(text) > _MAX_CONTAINERS and _brackets(text) > _MAX_CONTAINERS:
        raise damaged(where, f"it has over {_MAX_CONTAINERS:,} lists and objects")
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_int64)
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)[:200] if text else "it is empty"
    raise IncidentError(f"{where} is not valid JSON ({problem}). {_FIX}")


def decode(kind: type[T], data: object, where: str) -> T:
    """Check every type. Unknown keys are ignored, and keys that have a default may be absent."""
    import msgspec  # so that the GPU checks run on a machine that has only torch

    level = [data]
    for _ in range(_TYPED_DEPTH + _MAX_DEPTH):
        children = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            break
    else:
        raise damaged(where, f"a value is nested more than {_MAX_DEPTH} deep")
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(where, _in_plain_words(str(error))[:200]) from None


def damaged(where: object, problem: object) -> IncidentError:
    return IncidentError(f"{where} is damaged: {problem}. {_FIX}")


def too_new(where: object, version: object, known: int) -> IncidentError:
    return IncidentError(
        f"{where} has format version {version}, and this nanprobe reads up to {known}. "
        "Upgrade nanprobe."
    )


def _brackets(text: str | bytes) -> int:
    if isinstance(text, str):
        return text.count("[") + text.count("{")
    return text.count(b"[") + text.count(b"{")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number


def _int64(text: str) -> int:
    if len(text) > 18 and (len(text) > 20 or not -(1 << 63) <= int(text) < 1 << 63):
        raise ValueError(f"{text[:30]} does not fit in 64 bits")
    return int(text)


def _in_plain_words(message: str) -> str:
    """Reword msgspec's message, as in "step should be int, not str"."""
    problem, _, path = message.replace("`", "").partition(" - at $")
    if missing := re.fullmatch("Object missing required field (.*)", problem):
        return f"{path}.{missing[1]} is missing".lstrip(".")
    problem = re.sub("Expected (.*), got", r"should be \1, not", problem)
    return f"{path.lstrip('.') or 'the top level'} {problem}"
