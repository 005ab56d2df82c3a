"""Containment: keeps a spoilt request's tokens from its client, and its NaN from later requests.

1. The worker that replies adds a `Verdict` to the output of a bad step (`worker.py`).
2. The scheduler drops the bad tokens, and retries or fails the requests (`scheduler.py`). It first
   has every worker look for NaN in those requests' earlier KV blocks (`cache.py`).
3. The bad blocks leave the prefix cache (`quarantine.py`). Once nobody holds them, `Orders` to
   zero them go to the workers with the next step.
"""

import contextlib
from typing import Any

from nanprobe.engines.common.patching import observe


def install(mode: str) -> None:
    """Wait for the engine core to make its scheduler. If it never does, the workers say so."""

    def connect(_: None, core: Any) -> None:
        from nanprobe.engines.vllm.contain import scheduler

        scheduler.connect(core, mode)

    with contextlib.suppress(ImportError, AttributeError):
        from vllm.v1.engine.core import EngineCore

        # The first call once there is a scheduler. Plugins load too late to wrap `__init__`.
        observe(EngineCore, "_initialize_effective_attention_block_size", after=connect)
