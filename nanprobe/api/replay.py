"""`replay_incident`: what `nanprobe replay` finds, for a program."""

from dataclasses import dataclass

from nanprobe.api.records import PathLike, earliest_origin
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.replay import replay


@dataclass(frozen=True)
class Replay:
    """What a replay found. The fields are those of `nanprobe replay --json`."""

    id: str
    reference: str  # finite, non_finite or unavailable
    native: str  # the real kernel: reproduced, not_reproduced or unavailable
    conclusion: str


def replay_incident(path: PathLike) -> Replay:
    """Run an incident's saved operands through the reference, the real kernel and the what-ifs.

    `path` is as for `open_incident`. The kernel runs in this process, and may crash it. What
    cannot run here is "unavailable", and the conclusion says why.
    """
    origin = earliest_origin(path)
    snapshot = read_snapshot(origin.snapshot_path) if origin.snapshot_path else None
    result = replay(origin.record, snapshot, lambda *_: None)
    return Replay(result.id, result.reference, result.native, result.conclusion)
