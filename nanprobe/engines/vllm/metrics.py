"""Puts the workers' heartbeats on the server's own /metrics.

Workers are other processes, and vLLM carries no plugin's figures from them to the API server.
So each scrape reads their files.
"""

import time

from prometheus_client import REGISTRY, CollectorRegistry, multiprocess
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from nanprobe.engines.vllm.own_workers import OwnWorkers
from nanprobe.engines.vllm.patching import observe
from nanprobe.errors import log_failure
from nanprobe.incident.metrics import families


def install(workers: OwnWorkers) -> None:
    """Costs nothing in a process that serves no /metrics."""
    collector = _Heartbeats(workers)

    def add(
        _: None, __: object, registry: CollectorRegistry | None, *___: object, **____: object
    ) -> None:
        if registry:
            registry.register(collector)

    REGISTRY.register(collector)
    # With several API servers, or PROMETHEUS_MULTIPROC_DIR, vLLM serves a registry of its own.
    observe(multiprocess.MultiProcessCollector, "__init__", after=add)


class _Heartbeats(Collector):
    def __init__(self, workers: OwnWorkers) -> None:
        self._workers = workers

    def describe(self) -> list[Metric]:
        """Keeps the registry from collecting when this is registered."""
        return []

    def collect(self) -> list[Metric]:
        try:
            return list(families(self._workers.latest(), time.time()))
        except Exception:
            log_failure("collecting metrics")
            return []
