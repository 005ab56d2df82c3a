"""The workers of an incident folder, in Prometheus's text format."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from nanprobe.incident.metrics import families
from nanprobe.incident.workers import Worker
from nanprobe.reports.text import printable


def render(workers: Sequence[Worker], now: float) -> bytes:
    """`workers` are all that the folder holds, oldest first."""
    registry = CollectorRegistry()
    registry.register(_Fixed(families(_current(workers, now), now, by_server=True)))
    return generate_latest(registry)


def _current(workers: Sequence[Worker], now: float) -> list[Worker]:
    """One for each server and rank, since a collector refuses a file that repeats a series."""
    latest = {(each.server_id, each.rank): each for each in map(_with_labels, workers)}
    last_start = max((each.started for each in workers), default=0)

    def is_replaced(worker: Worker) -> bool:
        # vLLM often kills its workers, and a restart has a new id. The old ones must not alert.
        return worker.state_at(now) == "silent" and worker.heartbeat <= last_start

    return [each for each in latest.values() if each.is_listed(now) and not is_replaced(each)]


def _with_labels(worker: Worker) -> Worker:
    """Under `attach` there is no server, and several processes may all be rank 0."""
    warnings = {printable(kind): count for kind, count in worker.warnings.items()}
    return replace(worker, server_id=printable(worker.server_id or worker.id), warnings=warnings)


class _Fixed(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = list(metrics)

    def collect(self) -> list[Metric]:
        return self._metrics
