"""Settings, read once from `NANPROBE`, the TOML file it may name, and `NANPROBE_<KEY>`."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanprobe.errors import SettingsError

LEVELS = ("light", "standard", "deep")
_ON = ("1", "true", "on", "yes")
_OFF = ("", "0", "false", "off", "no")
_PREFIX = "NANPROBE_"


def default_directory() -> Path:
    """Find the incident folder that is used when none is set."""
    state = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    return Path(state) / "nanprobe"


@dataclass(frozen=True)
class Settings:
    """Checked settings. docs/reference/settings.md describes each."""

    level: str = "standard"
    dir: Path = field(default_factory=default_directory)
    arena_size: int = 256 << 20
    snapshot_interval: float = 10.0
    timeline_steps: int = 256
    kernels: str = "auto"
    disk_quota: int = 4 << 30
    audit: bool = False
    audit_interval: float = 10.0
    audit_cpu_share: float = 0.02
    server_id: str = ""
    contain: str = "off"
    scan: str = "held"


def is_on(environ: Mapping[str, str] = os.environ) -> bool:
    return environ.get("NANPROBE", "").strip().lower() not in _OFF


def load(environ: Mapping[str, str] = os.environ, **arguments: object) -> Settings:
    """Read the settings. Arguments that are not None outrank variables, which outrank the file."""
    given = {**_from_switch(environ), **_from_variables(environ)}
    given |= {key: (f"argument {key}", raw) for key, raw in arguments.items() if raw is not None}
    values = {}
    for key, (source, raw) in given.items():
        parse, choices = _KEYS[key]
        try:
            values[key] = parse(raw)
        except (ValueError, TypeError, OverflowError, RuntimeError):
            raise SettingsError(
                f"The setting {key} cannot be {raw!r} ({source}). It must be {choices}."
            ) from None
    return Settings(**values)


def _from_switch(environ: Mapping[str, str]) -> dict[str, tuple[str, object]]:
    switch = environ.get("NANPROBE", "").strip()
    if switch.lower() in _ON + _OFF:
        return {}
    if switch.lower() in LEVELS:
        return {"level": ("NANPROBE", switch)}
    path = Path(os.path.expanduser(switch))  # noqa: PTH111 - Path's raises on an unknown user
    import charset_normalizer  # only a file needs it

    try:
        # Only Unicode, since a wrong guess at a code page would silently change a path.
        text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16"], threshold=1)
        table = tomllib.loads(str(text.best() or path.read_text("utf-8")))
    except OSError as error:
        raise SettingsError(
            f"NANPROBE cannot be {switch!r} (as a file: {error.strerror}). It must be 1, 0, "
            f"a level ({', '.join(LEVELS)}) or the path of a TOML file."
        ) from None
    except ValueError as error:
        raise SettingsError(f"{path}, named by NANPROBE, is not valid TOML: {error}") from None
    for key, value in table.items():
        if key not in _KEYS:
            raise _unknown(f"{key} = {value!r} in {path}", key)
    return {key: (f"in {path}", value) for key, value in table.items()}


def _from_variables(environ: Mapping[str, str]) -> dict[str, tuple[str, object]]:
    found: dict[str, tuple[str, object]] = {}
    for name, value in environ.items():
        if not name.startswith(_PREFIX) or not value.strip():
            continue
        key = name.removeprefix(_PREFIX).lower()
        if key in _KEYS:
            found[key] = (f"from {name}", value.strip())
        # Only near misses are errors: Kubernetes sets NANPROBE_PORT and the like in every
        # pod of a namespace that has a service of that name.
        elif _nearest(key):
            raise _unknown(f"{name}={value}", key)
    return found


def _nearest(key: str) -> str | None:
    key = key.lower()
    close = difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.75)
    close += [known for known in _KEYS if key.startswith(known) or known.startswith(f"{key}_")]
    return close[0] if close else None


def _unknown(what: str, key: str) -> SettingsError:
    hint = f" Did you mean {nearest}?" if (nearest := _nearest(key)) else ""
    return SettingsError(f"Unknown setting: {what}.{hint} The keys are {', '.join(_KEYS)}.")


def _choice(*choices: str) -> tuple[Callable[[Any], str], str]:
    def parse(raw: object) -> str:
        return choices[choices.index(str(raw).lower())]

    return parse, f"one of {', '.join(choices)}"


def _within(kind: type, low: float, high: float) -> Callable[[Any], Any]:
    def parse(raw: object) -> Any:
        number = kind(str(raw))  # through text, so that True and 2.5 are not whole numbers
        if not low <= number < high:
            raise ValueError(raw)
        return number

    return parse


def _size(largest: int) -> Callable[[Any], Any]:
    def parse(raw: object) -> Any:
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(raw).lower())
        if not match:
            raise ValueError(raw)
        number, unit, binary = match.groups()
        scale = (1024 if binary else 1000) ** ("kmgt".index(unit) + 1) if unit else 1
        return _within(int, 1 << 20, largest + 1)(int(float(number) * scale))

    return parse


def _flag(raw: object) -> bool:
    if (word := str(raw).lower()) not in _ON + _OFF:
        raise ValueError(raw)
    return word in _ON


def _name(raw: object) -> str:
    if not re.fullmatch(r"[\w.-]{1,128}", str(raw), re.ASCII):
        raise ValueError(raw)
    return str(raw)


def _folder(raw: Any) -> Path:
    path = Path(raw).expanduser().absolute()
    if raw == "" or os.path.isfile(path):  # noqa: PTH113 - Path's raises without permission
        raise ValueError(raw)
    return path


_KEYS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "level": _choice(*LEVELS),
    "dir": (_folder, "the path of a folder"),
    "arena_size": (_size(64 << 30), "a size from 1MiB to 64GiB, such as 512MiB or 2 GB"),
    "snapshot_interval": (_within(float, 0, math.inf), "a number of seconds, 0 or more"),
    "timeline_steps": (_within(int, 1, 10_001), "a whole number from 1 to 10000"),
    "kernels": _choice("auto", "triton", "torch"),
    "disk_quota": (_size(1 << 50), "a size of 1MiB or more, such as 512MiB or 2 GB"),
    "audit": (_flag, "true or false"),
    "audit_interval": (_within(float, 0, math.inf), "a number of seconds, 0 or more"),
    "audit_cpu_share": (_within(float, 1e-4, math.nextafter(1, 2)), "a number from 0.0001 to 1"),
    "server_id": (_name, "up to 128 letters, digits, dots, dashes and underscores"),
    "contain": _choice("off", "fail", "retry"),
    "scan": _choice("held", "inline"),
}
