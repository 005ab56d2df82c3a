"""Builds dataclasses from JSON that a stranger may have written.

pydantic would do this, but serving images pin it, and importing it would slow the CLI.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from nanprobe.errors import IncidentError

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_FIX = "Copy it again from where it was made."
_MAX_CONTAINERS = 500_000  # each takes 3 bytes in a file, and 60 or more in memory
_MAX_DEPTH = 32  # of a value that has no declared type


class _MisfitError(Exception):
    """The path grows as this passes outwards, so that sound data pays nothing for it."""

    path = ""


def parse_json(text: str | bytes, where: str) -> Any:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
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
    try:
        return typing.cast(T, _decoder(typing.cast(Any, kind))(data))
    except _MisfitError as error:
        path = error.path.removeprefix(".")[:200] or "the top level"
        raise damaged(where, f"{path} {error}") from None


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


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    """Types are looked into once, since `triage` decodes millions of values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or kind is object:
        return _untyped
    if origin is types.UnionType:  # always `X | None`
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is list:
        item = _decoder(arguments[0])
        return lambda data: _each(item, enumerate(_expect(list, data)), "[{}]")
    if origin is dict:
        value = _decoder(arguments[1])
        return lambda data: dict(
            zip(_expect(dict, data), _each(value, data.items(), ".{}"), strict=True)
        )
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    return functools.partial(_expect, kind)


def _dataclass_decoder(kind: Any) -> _Decoder:
    fields: list[tuple[str, Any, _Decoder, bool]] = []
    for each in dataclasses.fields(kind):
        hint: Any = each.type
        required = each.default is each.default_factory is dataclasses.MISSING
        fields.append((each.name, hint, _decoder(hint), required))

    def build(data: Any) -> Any:
        _expect(dict, data)
        values = {}
        try:
            for name, hint, decoder, required in fields:
                if name in data:
                    value = data[name]
                    values[name] = value if type(value) is hint else decoder(value)
                elif required:
                    raise _MisfitError("is missing")
        except _MisfitError as error:
            error.path = f".{name}{error.path}"
            raise
        return kind(**values)

    return build


def _each(decoder: _Decoder, items: Iterable[tuple[Any, Any]], place: str) -> list[Any]:
    values = []
    for key, item in items:
        try:
            values.append(decoder(item))
        except _MisfitError as error:
            error.path = place.format(key) + error.path
            raise
    return values


def _expect(kind: type, data: Any) -> Any:
    if type(data) is kind:
        return data
    if kind is float and type(data) is int:  # JavaScript and jq write 1.0 as 1
        return float(data)
    found = "null" if data is None else type(data).__name__
    raise _MisfitError(f"should be {kind.__name__}, not {found}")


def _untyped(data: Any, depth: int = 0) -> Any:
    if isinstance(data, dict | list):
        if depth == _MAX_DEPTH:
            raise _MisfitError(f"is nested more than {_MAX_DEPTH} deep")
        for item in data.values() if isinstance(data, dict) else data:
            _untyped(item, depth + 1)
    return data
