"""Gives traced and untraced runs separate entries in two of vLLM's caches.

vLLM's keys know nothing of hooks. Left alone, a plain run's compiled code would load without the
probes, and a traced run's would crash the next plain start.

Nothing here may change what vLLM hashes of its configuration. That hash also names FlashInfer's
tuning results, and tuning again may pick other kernels than those that had the fault.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import nanprobe
from nanprobe.device import layout
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.steps import row_capacities
from nanprobe.settings import Settings

_FACTOR = "NANPROBE_COMPILE_KEY"


def separate(plan: Plan, settings: Settings) -> None:
    """Give this run its own entry in the compile cache. Call it before the first forward."""
    from vllm import envs

    if not ((plan.traced or plan.holds) and plan.is_compiled):
        envs.environment_variables.pop(_FACTOR, None)  # an earlier engine's, in this process
        return
    # All that the compiled code has as constants, and whether it may reuse its buffers.
    sites = [(site.index, site.name, site.operands.codes) for site in plan.traced]
    sizes = len(plan.sites), settings.arena_size, row_capacities(plan.runner)
    key = _key(layout.FINGERPRINT, settings.level, settings.kernels, sizes, sites, plan.holds)
    # The compile cache hashes every entry of this table, and no other cache does.
    envs.environment_variables[_FACTOR] = lambda: key

    compilation = plan.config.compilation_config
    # Inductor cannot know that opaque ops probe too, so to save memory it may run one early.
    is_split = compilation.splitting_ops and not compilation.use_inductor_graph_partition
    if plan.traced and (settings.level == "deep" or not is_split):
        import torch._inductor.config

        torch._inductor.config.reorder_for_peak_memory = False
    # A folder that the user chose is used as it is, with no key in its path.
    if compilation.cache_dir:
        compilation.cache_dir = str(Path(compilation.cache_dir) / f"nanprobe-{key}")


def separate_startup_plan(settings: Settings) -> None:
    """Give this run its own memory plan, since an untraced one leaves no room for the arena."""
    from vllm import envs

    if not getattr(envs, "VLLM_ENABLE_STARTUP_PLAN", False):  # which earlier releases lack
        return
    from vllm.v1.worker import startup_plan

    fingerprint = startup_plan.compute_plan_fingerprint
    fingerprint = getattr(fingerprint, "__wrapped__", fingerprint)

    @functools.wraps(fingerprint)
    def with_key(*args: Any, **kwargs: Any) -> str:
        key = _key(settings.level, settings.arena_size, settings.scan)
        return f"{fingerprint(*args, **kwargs)}-{key}"

    startup_plan.compute_plan_fingerprint = with_key


def _key(*facts: object) -> str:
    return hashlib.sha256(repr((nanprobe.__version__, *facts)).encode()).hexdigest()[:12]
