"""All that code outside `engines` knows of an engine. No profile imports its engine, or torch."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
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
class Profile:
    title: str
    packages: tuple[str, ...]  # whose versions matter to a replay, the engine's own first
    words: Words = Words()
    release: Release = (0, 0)  # the one whose flags these are
    kernel_flags: Mapping[str, str] = field(default_factory=dict)  # each selects a replay kernel
    # Builds the command that starts a server like the one in a record's environment.
    serve_command: Callable[[Mapping[str, Any]], list[str]] | None = None
    cache_advice: str = ""  # what to do about bad KV blocks
    # Matches the request ids that the engine makes up itself, which say nothing of a user.
    generated_id: str = r"\d{1,9}"
    checks: Sequence[Callable[[], Check]] = ()


def profile_of(environment: Mapping[str, Any]) -> Profile:
    """Look up a record's engine, by name or else by its versions. The default is plain PyTorch."""
    named = [
        environment.get("engine"),
        *(name for name in ENGINES if name in _versions(environment)),
    ]
    module = ENGINES[next((name for name in map(str, named) if name in ENGINES), "torch")]
    profile: Profile = importlib.import_module(module).PROFILE
    return profile


def words_of(*environments: Mapping[str, Any]) -> Words:
    """Choose the words for some records. If engines differ or are unknown, they are a server's."""
    names = {str(each.get("engine")) for each in environments}
    is_known = len(names) == 1 and names <= ENGINES.keys()
    return profile_of(environments[0]).words if is_known else Words()


def _versions(environment: Mapping[str, Any]) -> Mapping[str, Any]:
    return found if isinstance(found := environment.get("versions"), dict) else {}


def recorded_versions(record: Record) -> dict[str, str]:
    versions = _versions(record.environment)
    packages = profile_of(record.environment).packages
    return {name: str(versions[name]) for name in packages if name in versions}


def release_of(record: Record) -> Release:
    """Find the engine's release in a record. If it is not there, assume the profile's own."""
    profile = profile_of(record.environment)
    version = recorded_versions(record).get(profile.packages[0], "")
    found = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return (int(found[1]), int(found[2])) if found else profile.release
