"""Which worker this is, and what software and hardware it runs on. It names no host or person."""

import contextlib
import functools
import hashlib
import platform
import re
import secrets
import time
import uuid
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import nanprobe
from nanprobe.incident.workers import Worker
from nanprobe.settings import Settings

_KERNELS = ("flashinfer-python", "humming-kernels", "tokenspeed-mla", "triton")
_ENGINES = ("vllm", "sglang", "sglang-kt", "sglang-kernel", "kt-kernel")
_PACKAGES = (*_ENGINES, *_KERNELS, "transformers")


@dataclass(frozen=True)
class Identity:
    environment: dict[str, Any]
    rank: int = 0
    stage: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    started: float = field(default_factory=time.time)

    def as_worker(self, settings: Settings, state: str, **figures: Any) -> Worker:
        names: dict[str, Any] = {name: self.environment.get(name) for name in ("host_id", "gpu_id")}
        names |= {"server_id": settings.server_id, "level": settings.level}
        return Worker(self.id, self.rank, state, int(self.started), 0, **names, **figures)


def describe_environment(device: torch.device) -> dict[str, Any]:
    versions = {"nanprobe": nanprobe.__version__, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    driver = re.search(r"\d+\.\d+(\.\d+)?", _read("/proc/driver/nvidia/version"))
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    gpu = properties(device) if properties else None
    return {
        "versions": versions,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "driver": driver[0] if driver else None,
        "device": getattr(gpu, "name", device.type),
        "host_id": host_id(),
        "gpu_id": _salted(str(gpu.uuid)) if gpu is not None and hasattr(gpu, "uuid") else None,
    }


@functools.cache
def host_id() -> str:
    """Hash the boot id, which a host's containers share. A hashed host name could be guessed."""
    return _salted(_read("/proc/sys/kernel/random/boot_id") or str(uuid.getnode()))


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _salted(identity: str) -> str:
    return hashlib.sha256(f"nanprobe:{identity}".encode()).hexdigest()[:12]
