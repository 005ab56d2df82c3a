"""Finds the test that a report can hold: one that makes its operands from seeds."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from nanprobe.errors import NanprobeError, UnavailableError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.replay.builds import describe_build
from nanprobe.replay.minimize import minimize
from nanprobe.replay.randomness import RANDOM_ID
from nanprobe.replay.runners import recorded_kernel
from nanprobe.replay.script import make_script


@dataclass(frozen=True)
class Reproducer:
    """It is made afresh for each report. A bundle never keeps it, since its text is code."""

    build: str = ""  # which build of the kernel the server had, if it is a fork
    test: str = ""  # the source
    finding: str = ""  # what minimising found, if the report did that
    can_call_kernel: bool = True  # as far as is known


def find_reproducer(
    record: Record, snapshot: Snapshot, on_trial: Callable[[int], None] | None
) -> Reproducer:
    """`record` is a redacted one. With `on_trial`, a recorded call is minimised first."""
    try:
        kernel = recorded_kernel(record, snapshot)
    except (NanprobeError, UnavailableError):
        return Reproducer(can_call_kernel=False)
    build, finding = describe_build(record, kernel) if kernel.fork else "", ""
    with contextlib.suppress(NanprobeError, UnavailableError):
        if on_trial and not record.id.endswith(RANDOM_ID):
            result, snapshot, record = minimize(record, snapshot, on_trial, repeat=1, random=True)
            finding = result.conclusion
        if (
            record.id.endswith(RANDOM_ID)
            and (made := make_script(record, snapshot)).operands is None
        ):
            return Reproducer(build, made.text, finding)
    return Reproducer(build)
