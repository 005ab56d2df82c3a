"""The terminal output of `replay` and `minimize`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nanprobe.engines.profile import words_of
from nanprobe.incident.record import Record
from nanprobe.operations.summary import summarize
from nanprobe.reports import terminal
from nanprobe.text import counted

if TYPE_CHECKING:
    from nanprobe.replay.minimize import Minimized
    from nanprobe.replay.result import KernelRun, ReplayResult

_RAN_ON = {"native": "kernel", "reference": "reference", None: "-"}


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """Show progress on stderr, if that is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    stderr = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_replay(record: Record, result: "ReplayResult") -> None:
    terminal.line(result.conclusion, "bold")
    terminal.facts(_replay_facts(record, result))
    if result.what_if:
        words = {True: "yes", False: "no", None: "unknown"}
        terminal.line()
        terminal.table(
            ("what if", "cures", "ran on", "why"),
            [(e.name, words[e.cures], _RAN_ON[e.ran_on], e.reason or "") for e in result.what_if],
        )


def _replay_facts(record: Record, result: "ReplayResult") -> Iterator[tuple[str, object]]:
    details = result.reference_details
    yield "incident", record.id
    yield "recorded", summarize(record)
    yield "reference", result.reference
    if details.verdict != "unavailable":
        yield "rows", f"{details.rows:,} computed again, of which {details.bad_rows:,} had been bad"
    if details.relative_error is not None:
        yield "agreement", f"relative error {details.relative_error:.2g} on finite values"
    if worst := details.agreement:
        yield (
            "worst",
            f"{worst.error:.2g} at {worst.where}; {worst.format} allows {worst.tolerance}",
        )
    if details.first_bad_stage:
        yield "first bad", details.first_bad_stage
    yield "kernel", _kernel_run(result.native_details)
    if result.backend:
        yield "backend", _kernel_run(result.backend)
    for note in (*details.notes, *result.native_details.notes):
        yield "note", note


def _kernel_run(run: "KernelRun") -> str:
    if run.verdict == "unavailable":
        return f"unavailable: {run.reason}"
    verdict = run.verdict.replace("_", " ")
    return f"{verdict}: {run.kernel} failed in {run.failures} of {counted(run.runs, 'run')}"


def print_minimized(record: Record, result: "Minimized", output: Path) -> None:
    terminal.line(result.conclusion, "bold")
    random = {True: "fails too", False: "passes", None: "cannot be tried"}
    terminal.facts(
        [
            *(_sizes(result) if words_of(record.environment).is_server else ()),
            ("ran on", f"the {_RAN_ON[result.ran_on]}, in {result.trials} trials"),
            ("random", random[result.random_operands_fail]),
            ("output", output),
        ]
    )


def _sizes(result: "Minimized") -> Iterator[tuple[str, object]]:
    before = result.original
    yield "requests", f"{result.requests} (was {before.requests})"
    for label, name in (("KV length", "kv_len"), ("query length", "query_len")):
        text = f"{getattr(result, name)} (was {getattr(before, name)})"
        if (shorter := result.boundaries.get(name)) is not None:
            text += f"; {shorter.length} {shorter.verdict.replace('_', ' ')}"
        yield label, text
    yield "padding rows", f"{result.padding_rows} (was {before.padding_rows})"
