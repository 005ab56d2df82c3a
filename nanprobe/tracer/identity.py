"""Which worker this is."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from nanprobe.incident.workers import Worker
from nanprobe.settings import Settings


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
