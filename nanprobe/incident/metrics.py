"""Heartbeats as Prometheus metrics, for vLLM's /metrics and for `status --prometheus`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nanprobe.incident import Cause, Outcome
from nanprobe.incident.workers import Worker, WorkerState
from nanprobe.text import printable

_Family = type[CounterMetricFamily] | type[GaugeMetricFamily]
_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily
# One value for each rank, or None where it has none.
_PLAIN: list[tuple[_Family, str, str, Callable[[Worker], float | None]]] = [
    (_GAUGE, "heartbeat_timestamp_seconds", "The last heartbeat", lambda w: w.heartbeat),
    (_COUNTER, "steps", "Steps served", lambda w: w.steps),
    (_GAUGE, "sites", "Sites with a probe", lambda w: w.sites),
    (_GAUGE, "unwatched_sites", "Known gaps in what is watched", lambda w: w.unwatched),
    (_COUNTER, "repeats", "Hits counted under an earlier incident", lambda w: w.repeats),
    (_COUNTER, "request_errors", "Hits that a request caused itself", lambda w: w.request_errors),
    (_GAUGE, "unwritten_incidents", "Incidents not whole on disk", lambda w: w.unwritten),
    (_GAUGE, "folder_writable", "0 while the disk is full", lambda w: w.can_write),
    (_GAUGE, "disk_used_bytes", "Of the whole incident folder", lambda w: w.disk_bytes),
    (_GAUGE, "disk_quota_bytes", "The setting disk_quota", lambda w: w.disk_quota or None),
    (
        _GAUGE,
        "containing",
        "0 if the setting contain is on, and faults are only recorded all the same",
        lambda w: 0 if w.contain_refusal else None if w.contain == "off" else 1,
    ),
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


def families(workers: Sequence[Worker], now: float, *, by_server: bool = False) -> Iterator[Metric]:
    """Build the metrics. Workers must differ in rank, or with `by_server` in rank or server."""
    labels = ["server", "rank"] if by_server else ["rank"]

    def names(worker: Worker) -> list[str]:
        return [worker.server_id, str(worker.rank)] if by_server else [str(worker.rank)]

    yield _GAUGE("nanprobe_workers", "Workers whose heartbeat was found", len(workers))
    for kind, name, meaning, value_of in _PLAIN:
        family = kind(f"nanprobe_{name}", meaning, labels=labels)
        for worker in workers:
            if (value := value_of(worker)) is not None:
                family.add_metric(names(worker), value)
        yield family
    states = _GAUGE("nanprobe_state", "1 for the state that it is in", labels=[*labels, "state"])
    incidents = _COUNTER("nanprobe_incidents", "New incidents", labels=[*labels, "cause"])
    warnings = _COUNTER("nanprobe_early_warnings", "Odd peaks", labels=[*labels, "kind"])
    poisoned = _GAUGE("nanprobe_poisoned", "1 while bad KV blocks are being read", labels=labels)
    contained = _COUNTER(
        "nanprobe_contained_requests", "Requests taken off a fault", labels=[*labels, "outcome"]
    )
    for worker in workers:
        poisoned.add_metric(names(worker), worker.is_poisoned(now))
        for state in WorkerState:
            states.add_metric([*names(worker), state], state == worker.state_at(now))
        # From 0, or Prometheus would see no increase at the first.
        for cause in Cause:
            incidents.add_metric([*names(worker), cause], worker.incidents.get(cause, 0))
        for outcome in Outcome:
            contained.add_metric([*names(worker), outcome], worker.contained.get(outcome, 0))
        for name, count in worker.warnings.items():
            warnings.add_metric([*names(worker), name], count)
    yield from (states, incidents, warnings, poisoned, contained)


def as_text(workers: Sequence[Worker], now: float) -> bytes:
    """Render the metrics as text. `workers` are all that the folder holds, oldest first."""
    registry = CollectorRegistry()
    registry.register(_Fixed(families(_current(workers, now), now, by_server=True)))
    return generate_latest(registry)


def _current(workers: Sequence[Worker], now: float) -> list[Worker]:
    """Keep one worker for each server and rank, since a collector refuses a repeated series."""
    latest = {(each.server_id, each.rank): each for each in map(_with_labels, workers)}
    last_start = max((each.started for each in workers), default=0)

    def is_replaced(worker: Worker) -> bool:
        # vLLM often kills its workers, and a restart has a new id. The old ones must not alert.
        return worker.state_at(now) == WorkerState.SILENT and worker.heartbeat <= last_start

    return [each for each in latest.values() if each.is_listed(now) and not is_replaced(each)]


def _with_labels(worker: Worker) -> Worker:
    """Make a worker's labels printable. Under `attach` there is no server, so its id is used."""
    warnings = {printable(kind): count for kind, count in worker.warnings.items()}
    return replace(worker, server_id=printable(worker.server_id or worker.id), warnings=warnings)


class _Fixed(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = list(metrics)

    def collect(self) -> list[Metric]:
        return self._metrics
