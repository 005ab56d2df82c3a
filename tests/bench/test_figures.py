import itertools
import json
import os

import pytest

from bench.figures import TIMES, Row, figure, line, paired, ratios
from tests.helpers import run_python


def test_rounds_alternate_their_order_and_leave_out_the_warm_up():
    clock = itertools.count()
    samples = paired({"a": clock.__next__, "b": clock.__next__}, seconds=0)
    assert samples == {"a": [2, 5, 6], "b": [3, 4, 7]}


def test_a_ratio_is_taken_within_each_round():
    assert ratios([2, 30, 4], [1, 10, 4]).samples == [2, 3, 1]


def test_the_table_gives_the_target_the_spread_and_the_verdict():
    rows = [
        Row("a", figure([1e-6, 2e-6, 9e-6], "µs"), 2, beside={"b": figure([17.04], TIMES)}),
        Row("c", figure([0.8], "%"), at_least=85),
        Row("d", None, 3, unit="ms"),
    ]
    assert [line(row.cells()) for row in rows] == [
        f"| a | ≤ 2 µs | 2 µs (1.5 to 5.5) | met | b 17{TIMES} |",
        "| c | ≥ 85% | 80% | **missed** |  |",
        "| d | ≤ 3 ms | not measured |  |  |",
    ]


def bench(pytestconfig, *arguments, **variables):
    code = "from bench.__main__ import main; sys.exit(main())"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", **variables}
    return run_python(code, *arguments, cwd=pytestconfig.rootpath / "tools", env=env)


def test_an_unknown_group_is_refused(pytestconfig):
    done = bench(pytestconfig, "scan", "cpu")
    assert (done.returncode, "no group 'cpu'; choose from attach" in done.stderr) == (2, True)


@pytest.mark.slow
def test_without_a_gpu_its_rows_are_not_measured(pytestconfig, tmp_path):
    done = bench(pytestconfig, "gpu", "--json", tmp_path / "bench.json")
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert (done.returncode, done.stdout.count("not measured")) == (0, len(rows))
    assert {(row["figure"], row["verdict"]) for row in rows} == {(None, "")}


def test_a_group_that_dies_loses_neither_its_earlier_rows_nor_the_next_group(
    pytestconfig, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, bench\n"
        "def send_rows(group, sender):\n"
        "    sender.send(bench.Row(group, None))\n"
        "    if group == 'scan':\n"
        "        os._exit(1)\n"
        "bench.send_rows = send_rows\n"
    )
    path = os.pathsep.join(map(str, [tmp_path, pytestconfig.rootpath / "tools"]))
    done = bench(pytestconfig, "scan", "stall", "--json", tmp_path / "bench.json", PYTHONPATH=path)
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert ([row["measure"] for row in saved["rows"]], saved["failed"]) == (
        ["scan", "stall"],
        ["scan"],
    )
    assert (done.returncode, done.stdout.count("not measured")) == (1, 2)
