"""Puts the workers' heartbeats on the server's own /metrics.

Workers are other processes, and vLLM carries no plugin's figures from them to the API server.
So each scrape reads their files.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import REGISTRY, multiprocess
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nanprobe.engines.vllm.own_workers import OwnWorkers
from nanprobe.engines.vllm.patching import observe
from nanprobe.errors import log_failure
from nanprobe.incident.record import CAUSES
from nanprobe.incident.workers import STATES, Worker

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily
# One value for each rank, or None where it has none.
_PLAIN: list[tuple[_Family, str, str, Callable[[Worker], float | None]]] = [
    (_GAUGE, "heartbeat_timestamp_seconds", "The last heartbeat", lambda w: w.heartbeat),
    (_COUNTER, "steps", "Steps served", lambda w: w.steps),
    (_GAUGE, "sites", "Sites with a probe", lambda w: w.sites),
    (_GAUGE, "unwatched_sites", "Known gaps in what is watched", lambda w: w.unwatched),
    (_COUNTER, "repeats", "Hits counted under an earlier incident", lambda w: w.repeats),
    (_GAUGE, "unwritten_incidents", "Incidents not whole on disk", lambda w: w.unwritten),
    (_GAUGE, "disk_used_bytes", "Of the whole incident folder", lambda w: w.disk_bytes),
    (_GAUGE, "disk_quota_bytes", "The setting disk_quota", lambda w: w.disk_quota or None),
    (_COUNTER, "audits", "Calls compared", lambda w: w.audit.audits if w.audit else None),
    (_GAUGE, "audited_sites", "Sites compared", lambda w: w.audit.sites if w.audit else None),
    (
        _GAUGE,
        "audit_worst_error",
        "The relative error that is largest beside its tolerance",
        lambda w: w.audit.worst_error if w.audit else None,
    ),
    (
        _GAUGE,
        "audit_worst_tolerance",
        "The tolerance for that error",
        lambda w: w.audit.worst_tolerance if w.audit else None,
    ),
]


def install(workers: OwnWorkers) -> None:
    """Costs nothing in a process that serves no /metrics."""
    collector = _Heartbeats(workers)

    def add(_: None, __: object, registry: Any, *___: Any, **____: Any) -> None:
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
            return list(_families(self._workers.latest(), time.time()))
        except Exception:
            log_failure("collecting metrics")
            return []


def _families(workers: list[Worker], now: float) -> Iterator[Metric]:
    yield GaugeMetricFamily("nanprobe_workers", "Workers whose heartbeat was found", len(workers))
    for kind, name, meaning, value_of in _PLAIN:
        family = kind(f"nanprobe_{name}", meaning, labels=["rank"])
        for worker in workers:
            if (value := value_of(worker)) is not None:
                family.add_metric([str(worker.rank)], value)
        yield family
    states = _GAUGE("nanprobe_state", "1 for the state that it is in", labels=["rank", "state"])
    incidents = _COUNTER("nanprobe_incidents", "New incidents", labels=["rank", "cause"])
    warnings = _COUNTER("nanprobe_early_warnings", "Odd peaks", labels=["rank", "kind"])
    for worker in workers:
        rank = str(worker.rank)
        for state in STATES:
            states.add_metric([rank, state], state == worker.state_at(now))
        # From 0, or Prometheus would see no increase at the first.
        for cause in CAUSES:
            incidents.add_metric([rank, cause], worker.incidents.get(cause, 0))
        for name, count in worker.warnings.items():
            warnings.add_metric([rank, name], count)
    yield from (states, incidents, warnings)
