"""Whatever goes wrong inside nanprobe or under it, vLLM serves the same tokens."""

import errno
import os
import re
import resource

import pytest

from rig import Fault
from tests.engines.vllm.support.harness import SHORT, served, timeline_of, traced_engine
from tests.helpers import blame, cli_json, run_cli, wait_until


def log_lines(traced, text):
    return [line for line in traced.engine.log.splitlines() if "nanprobe:" in line and text in line]


@pytest.fixture
def expected(eager_fp16):
    eager_fp16.run([SHORT])
    return served(eager_fp16.engine)


def patch(worker, target, error):
    """Makes a function raise until `unpatch`."""
    import pytest

    def fail(*_, **__):
        raise error

    vars(worker).setdefault("patches", pytest.MonkeyPatch()).setattr(target, fail)


def unpatch(worker):
    worker.patches.undo()


def state(traced):
    return cli_json("status", traced.folder)["workers"][0]["state"]


def await_recovery(traced):
    """Without the minute that a blind worker waits for another missed step."""

    def hold(worker, seconds):
        from nanprobe.tracer import coverage

        before, coverage.BLIND_SECONDS = coverage.BLIND_SECONDS, seconds
        return before

    [seconds] = traced.engine.on_workers(hold, 0)
    traced.run([SHORT])
    traced.engine.on_workers(hold, seconds)
    wait_until(lambda: state(traced) == "armed")


def test_a_forward_that_passes_the_step_hook_by_makes_the_worker_blind(eager_fp16, expected):
    def bypass(worker):
        worker.hook = vars(worker.model_runner).pop("prepare_inputs")

    engine, said = eager_fp16.engine, len(log_lines(eager_fp16, "this worker is blind"))
    engine.dummy_step()
    assert state(eager_fp16) == "armed"
    engine.on_workers(bypass)
    try:
        assert served(engine) == expected
        wait_until(lambda: state(eager_fp16) == "blind", 10)
    finally:
        engine.on_workers(
            lambda worker: setattr(worker.model_runner, "prepare_inputs", worker.hook)
        )
    [line] = log_lines(eager_fp16, "this worker is blind")[said:]
    assert "no step was opened" in line
    metrics = run_cli("status", eager_fp16.folder, "--prometheus").stdout
    assert re.search(r'nanprobe_state\{.*state="blind".*\} 1', metrics)

    _, [incident] = eager_fp16.run([SHORT], Fault("decode", layer=1))
    assert "blind" in timeline_of(incident).events["name"]
    assert state(eager_fp16) == "blind"  # one good step does not vouch for the next
    await_recovery(eager_fp16)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("engines.vllm.runner.RunnerSeams.mapped_blocks", "no step was opened"),
        ("tracer.readback.ring.LedgerRing.send", "could not be fetched"),
        ("tracer.readback.hits.HitFinder.find", "could not be examined"),
    ],
)
def test_a_failure_at_any_stage_of_a_step_makes_the_worker_blind(eager_fp16, target, reason):
    engine = eager_fp16.engine
    engine.on_workers(patch, f"nanprobe.{target}", ZeroDivisionError("staged"))
    try:
        eager_fp16.run([SHORT], max_tokens=1)
        wait_until(lambda: state(eager_fp16) == "blind", 10)
    finally:
        engine.on_workers(unpatch)
    assert reason in log_lines(eager_fp16, "this worker is blind")[-1]
    await_recovery(eager_fp16)


def test_an_exception_in_every_wrapper_is_logged_once_for_each(eager_fp16, expected):
    engine = eager_fp16.engine
    for name in ("site.Site.probe", "tracer.Tracer.begin", "tracer.Tracer.end"):
        engine.on_workers(patch, f"nanprobe.tracer.{name}", ZeroDivisionError("planted"))
    try:
        assert served(engine) == served(engine) == expected
    finally:
        engine.on_workers(unpatch)
    places = [line.split("nanprobe: ")[1] for line in log_lines(eager_fp16, "planted")]
    assert len(places) == len(set(places)) >= 8
    assert any("dense layer" in place for place in places)
    assert all(place.endswith("The model runs on.") for place in places)
    _, [incident] = eager_fp16.run([SHORT], Fault("decode", layer=1))
    assert (blame(incident), incident["unwatched"]) == (("attention.decode", 1, "computed"), [])
    await_recovery(eager_fp16)


def test_vllms_own_exception_passes_through_unchanged(eager_fp16):
    def raised(worker):
        try:
            worker.model_runner.prepare_inputs(None)
        except TypeError as error:
            return str(error), error.__context__
        return None

    [(message, context)] = eager_fp16.engine.on_workers(raised)
    assert ("prepare_inputs() missing" in message, context) == (True, None)
    assert log_lines(eager_fp16, "TypeError") == []


def test_a_full_disk_delays_the_incident_and_nothing_else(eager_fp16, expected):
    engine = eager_fp16.engine
    engine.on_workers(patch, "os.fsync", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    try:
        assert eager_fp16.run([SHORT], Fault("decode", layer=1))[1] == []
        engine.plant()
        assert served(engine) == expected
    finally:
        engine.on_workers(unpatch)
    [line] = log_lines(eager_fp16, "No space left on device")
    assert "decode attention produced NaN or Inf from finite operands in layer 1" in line
    [incident] = eager_fp16.incidents()
    assert incident["snapshot"]["state"] == "complete"


def test_without_room_for_the_arena_the_server_goes_on_blind(engines, model, tmp_path):
    expected, limits = engines.served("eager", "0"), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (60 << 30, limits[1]))  # which the engine inherits
    try:
        with traced_engine(
            model("nvfp4"), tmp_path, env={"NANPROBE_ARENA_SIZE": "64GiB"}
        ) as traced:
            assert served(traced.engine) == expected
            wait_until(traced.folder.exists)
            [worker] = wait_until(lambda: cli_json("status", traced.folder)["workers"])
            [line] = log_lines(traced, "")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert worker["state"] == "blind"
    assert "tracing is off" in line
    assert "the arena of 65536 MiB cannot be allocated on cpu. Lower the setting arena_size" in line
