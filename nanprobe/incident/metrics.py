"""Heartbeats as Prometheus metrics, for vLLM's /metrics and for `status --prometheus`."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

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


def families(workers: Sequence[Worker], now: float, *, by_server: bool = False) -> Iterator[Metric]:
    """No two workers may share their rank, and with `by_server` their server as well."""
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
    for worker in workers:
        for state in STATES:
            states.add_metric([*names(worker), state], state == worker.state_at(now))
        # From 0, or Prometheus would see no increase at the first.
        for cause in CAUSES:
            incidents.add_metric([*names(worker), cause], worker.incidents.get(cause, 0))
        for name, count in worker.warnings.items():
            warnings.add_metric([*names(worker), name], count)
    yield from (states, incidents, warnings)
