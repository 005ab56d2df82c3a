"""Takes snapshots of healthy calls, and holds each against its reference."""

import contextlib

from nanprobe.incident.orders import capture_order
from nanprobe.incident.workers import read_workers
from nanprobe.reference.agreement import format_of, measure
from nanprobe.replay.compare import compare
from tests.engines.vllm.support.harness import CHUNKED, LONG, SHORT, snapshot_of
from tests.helpers import wait_until
from tests.operations.cases import edited


def captures(traced, patterns, prompts=(SHORT, LONG, CHUNKED), **sampling):
    """One incident for each pattern and worker."""
    traced.run([SHORT], max_tokens=1)  # which ends earlier faults
    workers = [each.id for each in read_workers(traced.folder)[0]]

    def serve():
        traced.engine.generate(list(prompts), **sampling)
        found = traced.incidents()
        assert {each["cause"] for each in found} <= {"manual"}
        return len(found) == len(patterns) * len(workers) and found

    with contextlib.ExitStack() as orders:
        for pattern in patterns:
            orders.enter_context(capture_order(traced.folder, pattern, workers, 300))
        return wait_until(serve, 240)


def check(traced, formats, **sampling):
    """`formats` gives the one that each pattern's output is expected to be judged by.

    The errors are printed, for the table in docs/reference/references.md. Returns the snapshots.
    """
    snapshots, found = [], []
    for incident in captures(traced, formats, **sampling):
        snapshots.append(snapshot := snapshot_of(incident))
        result, site = compare(snapshot, lambda done, total: None), incident["origin"]["site"]
        assert (result.verdict, snapshot.bad_rows) == ("finite", []), (site, result)
        print(f"healthy: {snapshot.operation} at {site}: {result.agreement}")
        if "shared_output" in snapshot.tensors:
            routed = measure(edited(snapshot, without=["shared_output"]), range(snapshot.live_rows))
            print(f"healthy: its routed experts alone: {routed}")
        assert result.agreement.error < 0.7 * result.agreement.tolerance, site
        found.append(format_of(snapshot))
    ranks = len(found) // len(formats)
    assert sorted(found) == sorted([*formats.values()] * ranks)
    return snapshots
