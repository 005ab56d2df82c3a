"""Takes secrets, hosts, paths and token ids out of all that a report holds.

Records are written without them. But request ids and model names come from users, and the text of
an exception can hold anything.
"""

import dataclasses
import os
import re
import socket
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from nanprobe.incident.record import Record, Unwatched
from nanprobe.reports import redaction_patterns as patterns

T = TypeVar("T")
_SHORTEST_SECRET = 6


class Redactor:
    """Equal things get equal placeholders, such as `<host 1>`, so request ids stay distinct."""

    def __init__(self, records: Iterable[Record], sites: Iterable[str] = ()) -> None:
        self._numbers: dict[str, dict[str, int]] = {}
        self._done: dict[str, str] = {}
        self._sites = set(sites)  # a module's path can look like a host's name
        for record in records:
            self._sites |= {record.origin.site, record.last_clean_site or ""}
        self._rules = [*_of_this_machine(), *patterns.RULES]

    def record(self, record: Record) -> Record:
        gaps = [Unwatched(gap.site, self.message(gap.reason)) for gap in record.unwatched]
        environment = _without_private_keys(record.environment)
        versions = environment.get("versions")
        clean = self.value(dataclasses.replace(record, unwatched=gaps, environment=environment))
        if isinstance(versions, dict):  # four numbers with dots are no address here
            clean.environment["versions"] |= {
                self.text(name): version
                for name, version in versions.items()
                if isinstance(version, str) and re.fullmatch(r"[\d.]+", version)
            }
        return clean

    def value(self, value: T) -> T:
        """A copy, with every string in it redacted."""
        result: Any = value
        if isinstance(value, str):
            result = self.text(value)
        elif isinstance(value, list):
            result = [self.value(item) for item in value]
        elif isinstance(value, dict):
            result = {self.value(key): self.value(item) for key, item in value.items()}
        elif dataclasses.is_dataclass(value):
            result = dataclasses.replace(
                result, **{k: self.value(v) for k, v in vars(value).items()}
            )
        return cast(T, result)

    def text(self, text: str) -> str:
        if text not in self._done:
            clean = text
            for kind, pattern in self._rules:
                clean = self._replace(kind, pattern, clean)
            if not patterns.GEOMETRY.search(text):
                clean = self._replace("numbers", patterns.NUMBERS, clean)
            self._done[text] = clean
        return self._done[text]

    def message(self, text: str) -> str:
        """For a sentence that may quote an exception. Only what is known to be harmless stays."""
        if found := patterns.EXCEPTION.search(text):
            harmless = patterns.HARMLESS.search(text, found.end())
            rest = harmless[0] if harmless else "<message>"
            text = text[: found.end()] + rest + ")" * text.count("(", 0, found.end())
        text = self._replace("text", patterns.QUOTED, text)
        return self.text(self._replace("numbers", patterns.NUMBERS, text))

    def _replace(self, kind: str, pattern: re.Pattern[str], text: str) -> str:
        def placeholder(found: re.Match[str]) -> str:
            if kind == "host" and found[0] in self._sites:
                return found[0]
            kept = found.groupdict().get("kept") or ""
            numbers = self._numbers.setdefault(kind, {})
            return f"{kept}<{kind} {numbers.setdefault(found[0][len(kept) :], len(numbers) + 1)}>"

        return pattern.sub(placeholder, text)


def _of_this_machine() -> list[tuple[str, re.Pattern[str]]]:
    """These need no telling shape. They are the server's own if the report is made beside it."""
    secrets, hosts, homes = set(), {socket.gethostname()}, {os.path.expanduser("~")}  # noqa: PTH111
    for name, value in os.environ.items():
        if patterns.SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            secrets.add(value)
        elif patterns.HOST_NAME.search(name) and not value.isdigit():
            hosts.add(value)
    hosts |= {host.partition(".")[0] for host in hosts if host[:1].isalpha()}
    hosts = {host for host in hosts if not patterns.ORDINARY.fullmatch(host)}
    found = [
        ("secret", "{}", secrets),
        ("path", r"(?:{})(?!\w)" + patterns.REST_OF_PATH, {h for h in homes if len(h) > 1}),
        ("host", r"(?i)(?<![a-z0-9])(?:{})(?![a-z0-9])", hosts),
    ]
    return [(kind, re.compile(form.format(_any_of(texts)))) for kind, form, texts in found if texts]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _without_private_keys(value: Any) -> Any:
    """nanprobe writes none of these, but the environment's keys are open to others."""
    if isinstance(value, list):
        return [_without_private_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    private = (patterns.SECRET_NAME, patterns.HOST_NAME, patterns.PRIVATE_NAME)
    return {
        key: _without_private_keys(item)
        for key, item in value.items()
        if not any(pattern.search(key) for pattern in private)
    }
