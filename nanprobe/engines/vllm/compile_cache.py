"""Gives traced and untraced runs separate entries in vLLM's compile cache.

vLLM's key knows nothing of hooks. Left alone, a plain entry would load without the probes, and a
traced entry would crash the next plain start.
"""

import hashlib
from pathlib import Path
from typing import Any

import nanprobe
from nanprobe.device import layout
from nanprobe.engines.vllm.batch import row_capacities
from nanprobe.engines.vllm.plan import Plan
from nanprobe.settings import Settings


def separate(plan: Plan, settings: Settings) -> None:
    """Must run before the first forward."""
    if not plan.traced:
        return  # the compiled code is vLLM's own, and so is its cache
    # All that the compiled code has as constants.
    sites = [(site.index, site.name, site.operands.codes) for site in plan.traced]
    sizes = len(plan.sites), settings.arena_size, row_capacities(plan.runner)
    facts = nanprobe.__version__, layout.FINGERPRINT, settings.level, settings.kernels, sizes, sites
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    extra = plan.config.additional_config
    if isinstance(extra, dict):
        plan.config.additional_config = {**extra, "nanprobe": key}  # the dict may be the user's
    else:
        plan.config.additional_config = _Keyed(extra, key)
    compilation = plan.config.compilation_config
    # Inductor cannot know that opaque ops probe too, so to save memory it may run one early.
    is_split = compilation.splitting_ops and not compilation.use_inductor_graph_partition
    if settings.level == "deep" or not is_split:
        compilation.inductor_compile_config.setdefault("reorder_for_peak_memory", False)
    # A folder that the user chose is used as it is, with no key in its path.
    if compilation.cache_dir:
        compilation.cache_dir = str(Path(compilation.cache_dir) / f"nanprobe-{key}")


class _Keyed:
    """Stands for an `additional_config` that is an object with its own hash."""

    def __init__(self, inner: Any, key: str) -> None:
        self.__dict__.update(_inner=inner, _key=key)

    def compute_hash(self) -> str:
        return f"{self._inner.compute_hash()}-nanprobe-{self._key}"

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in self.__dict__:  # while being copied
            raise AttributeError(name)
        return getattr(self._inner, name)
