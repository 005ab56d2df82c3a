"""Finds private text, such as keys, hosts and paths, and replaces it with placeholders.

The text is a stranger's, so no pattern may take more than linear time: each repeat is bounded,
starts only at the edge of a word, or cannot fail once it has begun. A group named `kept` stays.
"""

import dataclasses
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast

from nanprobe.engines.profile import profile_of
from nanprobe.incident.record import Record, Request, Unwatched

# A container is often named for its job. That identifies nobody, and a report needs these words.
ORDINARY = re.compile(
    "(?i).{0,2}|localhost|nanprobe|vllm|sglang|torch|python|triton|cuda|cpu|gpu|model|target|draft|"
    "prefill|decode|attention|moe|logits|sampler|output|input|cache|rank|layer|server|serving|"
    "worker|engine|true|false|none"
)

REST_OF_PATH = r"[^\s'\"),;]*"
_WORD_START = r"(?<![A-Za-z0-9])"
_TOP_DOMAINS = (
    "com|net|org|edu|gov|io|ai|co|dev|app|cloud|tech|internal|intranet|local|localdomain|lan|corp|"
    "svc|cluster|example|test|invalid|cn|jp|kr|in|sg|au|ca|us|uk|eu|de|fr|nl|ch|se|ru|br"
)
_HEX = "[0-9a-f]{1,4}"
_RULES = {
    "secret": [
        rf"{_WORD_START}(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|nvapi-|AKIA|ASIA|AIza)"
        r"(?:[A-Za-z0-9]{16,}|(?=[\w-]{0,40}[A-Z\d])[\w-]{12,})",
        rf"{_WORD_START}eyJ[\w-]{{8,}}[\w.-]*",  # a JSON Web Token
        r"(?i)(?P<kept>\bbearer[ -])[\w.~+/=-]{6,}",
        r"(?i)(?P<kept>(?:key|token|secret|password|passwd)['\"]?(?:=|: ?)['\"]?)[^\s'\"<&,;)]{4,}",
    ],
    "host": [
        rf"(?i){_WORD_START}[a-z][a-z0-9+]{{1,15}}://[^\s'\"<>)]+",
        r"(?<![\w.+-])[\w.+-]{1,64}@\w[\w.-]*",
        r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)(?::\d+)?",
        rf"{_WORD_START}ip(?:-\d{{1,3}}){{4}}(?:\.[\w-]+)*",
        rf"(?i)(?<![\w:])(?:{_HEX}:){{1,7}}(?:(?::{_HEX}){{1,7}}|(?:{_HEX}:){{6}}{_HEX})(?![\w:])",
        rf"(?i)(?<![\w.-])(?:[\w-]{{1,100}}\.){{1,8}}(?:{_TOP_DOMAINS})(?!\.?\w)(?::\d+)?",
        r"(?i)(?<![\w.-])[a-z][\w.-]{0,100}:\d{4,5}(?!\w)",
        r"(?i)(?P<kept>\b(?:host|hostname|node)(?:=|: ?)['\"]?)\w[\w.-]*",
        r"(?i)(?P<kept>\b(?:host|hostname|node) ['\"]?)(?=[\w.]{0,60}[\d-])[a-z][\w.-]*",
    ],
    "path": [
        # A person's folder may have spaces in its name.
        r"(?i)(?:[a-z]:)?[/\\](?:home|users)[/\\](?:[\w .-]{1,60}[/\\])?" + REST_OF_PATH,
        r"(?<![\w<>/)])(?:~\w{0,32}/|/[\w.-]{1,255}/|/root\b)" + REST_OF_PATH,
        rf"{_WORD_START}[A-Za-z]:\\" + REST_OF_PATH,
    ],
    "text": [r"(?i)(?P<kept>\b(?:prompts?|content|text)['\"]?(?:=|: ?))[^<\s].*"],
    "numbers": [
        r"(?i)(?P<kept>(?:\btoken|(?:token|input)[ _]?ids?)[ =:\[(]{1,3})[1-9]\d*(?:, ?\d+)*"
    ],
}
_PATTERNS = [(kind, re.compile(rule)) for kind, rules in _RULES.items() for rule in rules]

# A list of whole numbers may be token ids, unless the sentence is about a tensor's layout.
NUMBERS = re.compile(r"\[\d{1,9}(?:, ?\d{1,9})++(?:, ?\.\.\.)?\]?")
GEOMETRY = re.compile("shape|stride")
QUOTED = re.compile(r"(?<!\w)(['\"])(?=[^'\"\s]{0,200} )[^'\"]{1,2000}\1(?!\w)")
# What stands just before an exception's own text.
EXCEPTION = re.compile(
    r"(?:Error|Exception)(?:: |\()|(?:expects|failed|raised) \((?!\w{0,40}Error)"
)
HARMLESS = re.compile(
    r"(?:'\w{1,80}' object|(?:module|type object) '[\w.]{1,200}') has no attribute '\w{1,80}'"
    r"|No module named '[\w.]{1,200}'|cannot import name '\w{1,80}' from '[\w.]{1,200}'"
)
T = TypeVar("T")
_SHORTEST_SECRET = 6
_ALIAS = r"<request \d{1,9}>|request-\d{1,9}"  # from an earlier report, or from `minimize`


def _name(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(?<![a-z])(?:{words})(?![a-z])")


# The names of variables, and of keys in a record's environment.
SECRET_NAME = _name(
    "(?:api|access|secret)?_?keys?|token|secrets?|passw(?:or)?d|pass|pat|credentials?|auth|"
    "authorization|cookie"
)
HOST_NAME = _name("host(?!_id)|hostname|node_?name|pod_name|fqdn|master_addr|ip")
PRIVATE_NAME = _name("user|username|home|cwd|path|argv|command|env|environ|prompts?|(?:input_)?ids")


class Redactor:
    """Redacts text. Equal things get equal placeholders, so request ids stay distinct."""

    def __init__(self, records: Iterable[Record], sites: Iterable[str] = ()) -> None:
        self._numbers: dict[str, dict[str, int]] = {}
        self._done: dict[str, str] = {}
        self._sites = set(sites)  # a module's path can look like a host's name
        for record in records:
            self._sites |= {record.origin.site, record.last_clean_site or ""}
        self._rules = [*_of_this_machine(), *_PATTERNS]

    def record(self, record: Record) -> Record:
        record = self._with_safe_ids(record)
        gaps = [Unwatched(gap.site, self.message(gap.reason)) for gap in record.unwatched]
        environment = _without_private_keys(record.environment)
        versions = environment.get("versions")
        clean = self.value(replace(record, unwatched=gaps, environment=environment))
        if isinstance(versions, dict):  # four numbers with dots are no address here
            clean.environment["versions"] |= {
                self.text(name): version
                for name, version in versions.items()
                if isinstance(version, str) and re.fullmatch(r"[\d.]+", version)
            }
        return clean

    def _with_safe_ids(self, record: Record) -> Record:
        """Keep the request ids that the engine made up, and give all others an alias.

        A client or a proxy can put anything in an id, so no list of private shapes would do.
        """
        generated = re.compile(f"{profile_of(record.environment).generated_id}|{_ALIAS}", re.ASCII)

        def alias(name: str) -> str:
            return name if generated.fullmatch(name) else self._placeholder("request", name)

        def renamed(requests: list[Request]) -> list[Request]:
            return [replace(each, id=alias(each.id)) for each in requests]

        batch = replace(record.batch, requests=renamed(record.batch.requests))
        chunks = [{alias(name): keys for name, keys in x.items()} for x in batch.context_chunks]
        recent = [replace(each, requests=renamed(each.requests)) for each in record.repeats.recent]
        repeats = replace(record.repeats, recent=recent)
        return replace(record, batch=replace(batch, context_chunks=chunks), repeats=repeats)

    def value(self, value: T) -> T:
        """Copy a value, with every string in it redacted."""
        result: Any = value
        if isinstance(value, str):
            result = self.text(value)
        elif isinstance(value, list):
            result = [self.value(item) for item in value]
        elif isinstance(value, dict):
            result = {self.value(key): self.value(item) for key, item in value.items()}
        elif dataclasses.is_dataclass(value):
            result = replace(result, **{k: self.value(v) for k, v in vars(value).items()})
        return cast(T, result)

    def text(self, text: str) -> str:
        if text not in self._done:
            clean = text
            for kind, pattern in self._rules:
                clean = self._replace(kind, pattern, clean)
            if not GEOMETRY.search(text):
                clean = self._replace("numbers", NUMBERS, clean)
            self._done[text] = clean
        return self._done[text]

    def message(self, text: str) -> str:
        """Redact a sentence that may quote an exception, keeping only harmless parts."""
        if found := EXCEPTION.search(text):
            harmless = HARMLESS.search(text, found.end())
            rest = harmless[0] if harmless else "<message>"
            text = text[: found.end()] + rest + ")" * text.count("(", 0, found.end())
        text = self._replace("text", QUOTED, text)
        return self.text(self._replace("numbers", NUMBERS, text))

    def _replace(self, kind: str, pattern: re.Pattern[str], text: str) -> str:
        def placeholder(found: re.Match[str]) -> str:
            if kind == "host" and found[0] in self._sites:
                return found[0]
            kept = found.groupdict().get("kept") or ""
            return kept + self._placeholder(kind, found[0][len(kept) :])

        return pattern.sub(placeholder, text)

    def _placeholder(self, kind: str, text: str) -> str:
        numbers = self._numbers.setdefault(kind, {})
        return f"<{kind} {numbers.setdefault(text, len(numbers) + 1)}>"


def _of_this_machine() -> list[tuple[str, re.Pattern[str]]]:
    """Build patterns for this machine's own secrets and names, whatever they look like."""
    secrets, hosts, homes = set(), {socket.gethostname()}, {os.path.expanduser("~")}  # noqa: PTH111
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            secrets.add(value)
        elif HOST_NAME.search(name) and not value.isdigit():
            hosts.add(value)
    hosts |= {host.partition(".")[0] for host in hosts if host[:1].isalpha()}
    hosts = {host for host in hosts if not ORDINARY.fullmatch(host)}
    found = [
        ("secret", "{}", secrets),
        ("path", r"(?:{})(?!\w)" + REST_OF_PATH, {h for h in homes if len(h) > 1}),
        ("host", r"(?i)(?<![a-z0-9])(?:{})(?![a-z0-9])", hosts),
    ]
    return [(kind, re.compile(form.format(_any_of(texts)))) for kind, form, texts in found if texts]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _without_private_keys(value: Any) -> Any:
    """Drop keys with private-sounding names, which other tools may add to an environment."""
    if isinstance(value, list):
        return [_without_private_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    private = (SECRET_NAME, HOST_NAME, PRIVATE_NAME)
    return {
        key: _without_private_keys(item)
        for key, item in value.items()
        if not any(pattern.search(key) for pattern in private)
    }
