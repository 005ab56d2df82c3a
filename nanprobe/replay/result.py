"""What a replay found. The fields are the keys of `nanprobe replay --json`."""

from dataclasses import dataclass, field

from nanprobe.replay.compare import Comparison
from nanprobe.replay.native.release import Difference
from nanprobe.replay.what_ifs import WhatIf


@dataclass(frozen=True)
class KernelRun:
    verdict: str  # reproduced, not_reproduced or unavailable
    kernel: str | None = None  # its name for --backend
    reason: str | None = None  # why it is unavailable
    crashed: bool = False
    runs: int = 0
    failures: int = 0
    flag: str | None = None  # makes vLLM use this kernel
    notes: list[str] = field(default_factory=list)  # how the call differs from the recorded one


@dataclass(frozen=True)
class Replay:
    id: str
    reference: str
    native: str
    conclusion: str
    native_reason: str | None
    reference_details: Comparison
    native_details: KernelRun
    what_if: list[WhatIf] = field(default_factory=list)
    backend: KernelRun | None = None  # the one that --backend named
    versions_differ: list[Difference] = field(default_factory=list)
