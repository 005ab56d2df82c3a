"""The workers of an incident folder, for the terminal."""

from collections.abc import Sequence
from pathlib import Path

from nanprobe.incident import Outcome
from nanprobe.incident.workers import Worker, WorkerState
from nanprobe.reports import terminal

_HEADINGS = ("server", "rank", "state", "level", "steps", "sites", "incidents", "repeats")
_ADVICE = {
    WorkerState.BLIND: "A blind worker watches nothing. Its log says why.",
    WorkerState.SILENT: "A silent worker was killed, or cannot write to this folder.",
}
_POISONED = (
    "Requests are reading poisoned KV blocks, and will fail until those are cleared. Restart the "
    "server. With NANPROBE_CONTAIN=retry it cleans itself."
)


def print_status(directory: Path, workers: Sequence[Worker], is_paused: bool, now: float) -> None:
    if not workers:
        terminal.line(f"No running worker has a heartbeat in {directory}.")
    else:
        terminal.table((*_HEADINGS, "heartbeat"), [_row(each, now) for each in workers])
        latest = max(workers, key=lambda each: each.heartbeat)
        disk = f"{_size(latest.disk_bytes)} of {_size(latest.disk_quota)} in {directory}"
        terminal.facts([("disk used", disk)])
        terminal.section("Audit", [_audit(each) for each in workers if each.audit])
        terminal.section("Containment", _containment(workers))
    states = {each.state_at(now) for each in workers}
    notes = [advice for state, advice in _ADVICE.items() if state in states]
    if any(each.is_poisoned(now) for each in workers):
        notes.append(_POISONED)
    if not all(each.can_write for each in workers):
        notes.append("The disk is full, so incidents wait in memory and these counts are old.")
    if is_paused:
        notes.append("Tracing is paused in this folder, until nanprobe resume.")
    if unwritten := sum(each.unwritten for each in workers):
        notes.append(f"Incidents that are not whole on disk: {unwritten}. The log says why.")
    if warnings := sum(sum(each.warnings.values()) for each in workers):
        notes.append(f"Early warnings: {warnings}. The log names their sites.")
    terminal.section("Notes", notes)


def _row(worker: Worker, now: float) -> tuple[object, ...]:
    sites = f"{worker.sites}" + (f" ({worker.unwatched} unwatched)" if worker.unwatched else "")
    state = worker.state_at(now) + ", poisoned" * worker.is_poisoned(now)
    who = worker.server_id or "-", worker.rank, state, worker.level
    counts = f"{worker.steps:,}", sites, sum(worker.incidents.values()), f"{worker.repeats:,}"
    return *who, *counts, _age(now - worker.heartbeat)


def _containment(workers: Sequence[Worker]) -> list[str]:
    """Give a line for each server that asked for it."""
    lines = {}
    for worker in workers:
        server = worker.server_id or "-"
        if worker.contain_refusal:
            lines[server] = f"off, because {worker.contain_refusal}"
        elif worker.contain != "off":
            own = [each for each in workers if each.server_id == worker.server_id]
            counts = (f"{sum(x.contained.get(y, 0) for x in own):,} {y}" for y in Outcome)
            lines[server] = f"{worker.contain}; requests so far: {', '.join(counts)}"
    return [f"{server}: {line}" for server, line in lines.items()]


def _audit(worker: Worker) -> str:
    if worker.audit is None or not worker.audit.audits:
        return f"rank {worker.rank}: none yet"
    audit = worker.audit
    return (
        f"rank {worker.rank}: {audit.audits:,} calls at {audit.sites} sites; worst error "
        f"{audit.worst_error:.2g} against a tolerance of {audit.worst_tolerance:g}, "
        f"at {audit.worst_site}"
    )


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def _size(size: int) -> str:
    size = min(size, 1 << 70)
    return f"{size / 2**30:.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:.1f} MiB"
