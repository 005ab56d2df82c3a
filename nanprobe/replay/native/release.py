"""The release that wrote a snapshot, against the one that is installed."""

import re
from dataclasses import dataclass
from importlib import metadata

from nanprobe.incident.record import Record

Release = tuple[int, int]
CURRENT: Release = (0, 35)  # the vLLM whose calls and flags these modules follow

_PACKAGES = ("vllm", "flashinfer-python", "triton", "torch")


@dataclass(frozen=True)
class Difference:
    package: str
    recorded: str
    installed: str


def recorded_versions(record: Record) -> dict[str, str]:
    versions = record.environment.get("versions")
    versions = versions if isinstance(versions, dict) else {}
    return {name: str(versions[name]) for name in _PACKAGES if name in versions}


def release_of(record: Record) -> Release:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", recorded_versions(record).get("vllm", ""))
    return (int(found[1]), int(found[2])) if found else CURRENT


def differences(record: Record) -> list[Difference]:
    found = []
    for package, recorded in recorded_versions(record).items():
        try:
            installed = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
        # torch names its CUDA build in `__version__`, and not always in its metadata.
        if recorded != installed and recorded.partition("+")[0] != installed:
            found.append(Difference(package, recorded, installed))
    return found
