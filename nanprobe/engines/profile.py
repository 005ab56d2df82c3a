"""All that code outside `engines` knows of an engine. No profile imports its engine, or torch."""

import importlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanprobe.incident.record import Record
from nanprobe.operations.spec import Release

# For each value of a record's `environment.engine`, the module that holds its PROFILE.
ENGINES = {
    "vllm": "nanprobe.engines.vllm.profile",
    "sglang": "nanprobe.engines.sglang.profile",
    "torch": "nanprobe.engines.pytorch",
}
# What the servers' APIs put before a request's id.
ID_PREFIXES = ("chatcmpl-", "resp_", "cmpl-", "embd-", "score-", "classify-", "pooling-")


@dataclass(frozen=True)
class Check:
    """One line of `nanprobe doctor`."""

    name: str
    status: str  # ok, warning, failed or skipped
    detail: str


@dataclass(frozen=True, kw_only=True)
class Words:
    """What an engine's users call things, for sentences and headings. No JSON key follows it."""

    step: str = "step"
    request: str = "request"
    length: str = "KV length"
    query_length: str = "query length"
    backend: str = "backend"
    worker: str = "worker"
    phase: str = "phase"
    prefill: str = "prefill"
    decode: str = "decode"
    is_server: bool = True  # if not, nothing is said of ranks, CUDA graphs or padding

    def name_phase(self, phase: str) -> str:
        return {"prefill": self.prefill, "decode": self.decode}.get(phase, phase)


@dataclass(frozen=True, kw_only=True)
class Alternatives:
    """How a recorded server could be started otherwise. A flag is empty if it cannot be used."""

    backend_option: str = ""  # chooses the kernel of the record's origin
    backends: Sequence[str] | None = None  # its other values that would work; None if not known
    bfloat16: str = ""
    wider_cache: str = ""  # only if the origin's output is what the KV cache narrows
    no_graphs: str = ""
    can_contain: bool = False


@dataclass(frozen=True, kw_only=True)
class Profile:
    title: str
    packages: tuple[str, ...]  # whose versions matter to a replay, the engine's own first
    words: Words = Words()
    release: Release = (0, 0)  # the one whose flags these are
    kernel_flags: Mapping[str, str] = field(default_factory=dict)  # each selects a replay kernel
    # Builds the command that starts a server like a record's, with the backend that was at fault.
    serve_command: Callable[[Record], list[str]] | None = None
    alternatives: Callable[[Record], Alternatives] = lambda _: Alternatives()
    cache_advice: str = ""  # what to do about bad KV blocks
    # Matches the request ids that the engine makes up itself, which say nothing of a user.
    generated_id: str = r"\d{1,9}"
    # Gives each id by which a caller may know a request, from the one that a worker sees.
    request_names: Callable[[str], Iterable[str]] = lambda name: [name]
    dates_replies_at_start: bool = False  # if not, a reply's `created` may be when it ended
    checks: Sequence[Callable[[], Check]] = ()


def profile_of(environment: Mapping[str, Any]) -> Profile:
    """Look up a record's engine, by name or else by its versions. The default is plain PyTorch."""
    named = [
        environment.get("engine"),
        *(name for name in ENGINES if name in section(environment, "versions")),
    ]
    module = ENGINES[next((name for name in map(str, named) if name in ENGINES), "torch")]
    profile: Profile = importlib.import_module(module).PROFILE
    return profile


def words_of(*environments: Mapping[str, Any]) -> Words:
    """Choose the words for some records. If engines differ or are unknown, they are a server's."""
    names = {str(each.get("engine")) for each in environments}
    is_known = len(names) == 1 and names <= ENGINES.keys()
    return profile_of(environments[0]).words if is_known else Words()


def section(environment: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Give a dictionary inside an environment. A record may be a stranger's, and hold anything."""
    return found if isinstance(found := environment.get(key), dict) else {}


def flags_for(environment: Mapping[str, Any], *keys: str) -> list[str]:
    """Turn settings into flags of the same names. Those that are unset or "auto" are left out."""
    words = []
    for key in keys:
        flag, value = f"--{key.replace('_', '-')}", environment.get(key)
        if value is True:
            words.append(flag)
        elif type(value) in (str, int) and value != "auto":
            words += [flag, str(value)[:40]]
    return words


def recorded_versions(record: Record) -> dict[str, str]:
    versions = section(record.environment, "versions")
    packages = profile_of(record.environment).packages
    return {name: str(versions[name]) for name in packages if name in versions}


def release_of(record: Record) -> Release:
    """Find the engine's release in a record. If it is not there, assume the profile's own."""
    profile = profile_of(record.environment)
    version = recorded_versions(record).get(profile.packages[0], "")
    found = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return (int(found[1]), int(found[2])) if found else profile.release
