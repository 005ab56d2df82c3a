"""`nanprobe capture`."""

import time
from collections.abc import Callable
from pathlib import Path

import click

from nanprobe.cli import common, live
from nanprobe.errors import NanprobeError
from nanprobe.incident.orders import capture_order
from nanprobe.incident.workers import Answer, AnswerState, Worker, WorkerState
from nanprobe.reports import terminal

_SILENT = Answer(WorkerState.SILENT)
_HOPELESS = {AnswerState.NO_SITE, AnswerState.FAILED}
_UNDECIDED = {_SILENT.state, AnswerState.WAITING, AnswerState.PASSED_OVER}
_WRITING_SECONDS = 120.0
_OTHER_RANKS_SECONDS = 3.0  # an idle replica may get no traffic at all


@click.command()
@common.folder_argument
@click.option(
    "--site",
    default="*",
    metavar="PATTERN",
    help="A kind, such as attention.decode, or parts of a site's name, such as "
    "'layers.12.*.decode'. The first matching site that runs is saved.",
)
@click.option("--rank", "ranks", type=int, multiple=True, help="Ask only this rank. Repeatable.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 7 * 86400),
    default=60,
    metavar="SECONDS",
    show_default=True,
    help="How long to wait for traffic.",
)
@common.json_option
def capture(
    path: Path | None, site: str, ranks: tuple[int, ...], timeout: float, as_json: bool
) -> None:
    """Have running workers save a healthy call at their next real step."""
    directory = live.incident_folder(path)
    if not (timeout >= 0 and 0 < len(site) <= 1024):
        raise NanprobeError("Give --timeout in seconds, and --site as 1 to 1024 characters.")
    asked = _armed_workers(directory, ranks)
    seconds = live.ANSWER_SECONDS + timeout + _WRITING_SECONDS
    with capture_order(directory, site, [each.id for each in asked], seconds) as token:
        workers = _await_answers(directory, asked, token, timeout)
    answers = [(each, each.answers.get(token, _SILENT)) for each in workers]
    done = [(w, directory / said.detail) for w, said in answers if said.state == AnswerState.DONE]
    missed = [(each, answer) for each, answer in answers if answer.state != AnswerState.DONE]
    if not done:
        worker, answer = min(missed, key=lambda item: item[1].state == AnswerState.NO_SITE)
        reason = _reason(worker, answer, site, timeout)
        raise NanprobeError(f"Nothing was captured: rank {worker.rank} {reason}")
    for worker, answer in missed:
        if answer.state != AnswerState.NO_SITE:  # the site lies in another pipeline stage
            common.note(f"Rank {worker.rank} {_reason(worker, answer, site, timeout)}")
    if as_json:
        common.print_json({"captures": [{"rank": w.rank, "path": str(at)} for w, at in done]})
    else:
        for _, folder in done:
            terminal.line(str(folder))


def _armed_workers(directory: Path, ranks: tuple[int, ...]) -> list[Worker]:
    now = time.time()
    chosen = [each for each in live.workers_in(directory) if each.rank in ranks or not ranks]
    states = {each.state_at(now) for each in chosen}
    can_answer = (WorkerState.ARMED, WorkerState.STARTING)
    if able := [each for each in chosen if each.state_at(now) in can_answer]:
        return able
    if WorkerState.PAUSED in states:
        raise NanprobeError(f"Tracing is paused in {directory}. Run nanprobe resume first.")
    if WorkerState.BLIND in states:
        raise NanprobeError(f"No worker in {directory} is armed. See nanprobe status.")
    which = f" with the rank {' or '.join(map(str, ranks))}" if ranks else ""
    raise NanprobeError(f"No worker{which} is running in {directory}. {live.WHERE}")


def _await_answers(
    directory: Path, workers: list[Worker], token: str, timeout: float
) -> list[Worker]:
    """Wait in turn for the workers to hear the order, for traffic, and for the files."""

    def states(found: list[Worker]) -> set[str]:
        return {each.answers.get(token, _SILENT).state for each in found}

    def wait(seconds: float, is_over: Callable[[set[str]], bool]) -> list[Worker]:
        return live.watch(directory, workers, seconds, lambda found: is_over(states(found)))

    workers = wait(live.ANSWER_SECONDS, lambda found: found != {_SILENT.state})
    if states(workers) == {_SILENT.state}:
        return workers
    workers = wait(timeout, lambda found: AnswerState.DONE in found or found <= _HOPELESS)
    if AnswerState.DONE in states(workers):
        workers = wait(_OTHER_RANKS_SECONDS, _UNDECIDED.isdisjoint)
    return wait(_WRITING_SECONDS, lambda found: AnswerState.WRITING not in found)


def _reason(worker: Worker, answer: Answer, site: str, timeout: float) -> str:
    if answer.state == AnswerState.NO_SITE:
        hint = f" Its sites include {answer.detail}." if answer.detail else ""
        return f"has no site that matches {site!r} at the level {worker.level}.{hint}"
    if answer.state == WorkerState.SILENT:
        return "did not answer. It may have been killed, or its disk may hang. See nanprobe status."
    if answer.state in (AnswerState.WRITING, AnswerState.FAILED):
        return "could not write its snapshot. The server's log says why."
    if answer.state == AnswerState.WAITING:
        return f"had no traffic in {timeout:g} s. Send it a request, or raise --timeout."
    return (
        f"served requests, but no site that matches {site!r} ran in them while the arena was "
        "free. Send a request that reaches it, or raise --timeout."
    )
