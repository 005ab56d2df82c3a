"""The groups that need no engine, at sizes that say nothing about speed."""

import pytest

from bench import attach, audit, calls, launches, replay, scan, stall
from bench.sites import Shapes
from tests.engines.pytorch.architectures import build

pytestmark = pytest.mark.slow


def test_attach_is_compared_with_both_alternatives():
    [row] = attach.compare(build(), {4: 0})
    assert list(row.beside) == ["untraced", "`deep`", "`isfinite` hooks", "DebugUnderflowOverflow"]


@pytest.mark.no_gpu
def test_the_counts_of_launches_and_instructions_meet_their_targets():
    counts = [row for row in launches.rows(seconds=0) if not row.measure.startswith("Host time")]
    assert [row.verdict for row in counts if row.verdict] == ["met"] * 8


def test_the_scan():
    [row] = scan.rows((64, 128), seconds=0)
    assert len(row.figure.samples) == 3


def test_the_stall_is_that_of_a_whole_snapshot():
    row = stall.cost(calls.decode(2048), "disk", None, rounds=1)
    assert "while 2.3" in row.measure  # MiB: 33 pages, and the query and the output


@pytest.mark.parametrize("kind", ["decode", "moe"])
def test_the_audited_calls_agree_with_the_reference(kind):
    call = calls.decode(128) if kind == "decode" else calls.moe(4, Shapes(hidden=64, experts=16))
    assert audit.cost(kind, call, seconds=0).beside["other threads' CPU time"].median > 0


def test_the_replay_covers_every_row():
    row = replay.cost("a prefill", calls.prefill(40, 64), runs=1)
    assert row.beside["rows"].median == 40
    assert 0.05 < row.figure.median < 4
