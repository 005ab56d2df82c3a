"""Builds dataclasses from JSON that a stranger may have written.

pydantic would do this, but serving images pin it, and importing it would slow the CLI.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, TypeVar

from nanprobe.errors import IncidentError

T = TypeVar("T")
_FIX = "Copy it again from the server."


def parse_json(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise IncidentError(f"{where} is not valid JSON ({error}). {_FIX}") from None


def decode(kind: type[T], data: object, where: str) -> T:
    """Check every type. Unknown keys are ignored, and keys that have a default may be absent."""
    try:
        return typing.cast(T, _decode(kind, data, ""))
    except TypeError as error:
        raise damaged(where, str(error)) from None


def damaged(where: object, problem: object) -> IncidentError:
    return IncidentError(f"{where} is damaged: {problem}. {_FIX}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _decode(kind: Any, data: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin is types.UnionType:  # always `X | None`
        return None if data is None else _decode(arguments[0], data, path)
    expected = dict if dataclasses.is_dataclass(kind) else origin or kind
    if type(data) is not expected:
        found = "null" if data is None else type(data).__name__
        raise TypeError(f"{path or 'the top level'} should be {expected.__name__}, not {found}")
    if origin is list:
        return [_decode(arguments[0], item, f"{path}[{at}]") for at, item in enumerate(data)]
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{path}.{key}") for key, item in data.items()}
    if expected is not dict:
        return data
    values = {}
    for name, hint, required in _fields(kind):
        place = f"{path}.{name}" if path else name
        if name in data:
            values[name] = _decode(hint, data[name], place)
        elif required:
            raise TypeError(f"{place} is missing")
    return kind(**values)


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, bool]]:
    return [
        (each.name, each.type, each.default is each.default_factory is dataclasses.MISSING)
        for each in dataclasses.fields(kind)
    ]
