"""What a report says of the replay, and of how to get the fault again."""

import shlex
from collections.abc import Iterator

from nanprobe.incident.record import Record
from nanprobe.incident.summary import kv_lengths
from nanprobe.reports.blocks import Block, Bullets, Code, Commands, Facts, Prose, Table
from nanprobe.reports.report import Report

_CURES = {True: "yes", False: "no", None: "unknown"}
_SIZES = {"tp_size": "tensor", "pp_size": "pipeline", "dp_size": "data"}


def result(report: Report, limit: int) -> Iterator[Block]:
    if not report.analysis or not (replay := report.analysis.replay):
        why = "it was turned off for this report" if report.analysis else "there is no snapshot"
        yield Prose(f"No replay was run, because {why}.")
        return
    reference, kernel = replay.reference_details, replay.native_details
    verdict, native = replay.reference.replace("_", "-"), replay.native.replace("_", " ")
    if reference.rows:
        verdict += f" (rows run: {reference.rows:,}; recorded bad: {reference.bad_rows:,})"
    facts: list[tuple[str, object]] = [("Reference, in float32", verdict)]
    if reference.first_bad_stage:
        facts.append(("First bad stage", Code(reference.first_bad_stage)))
    if reference.relative_error is not None:
        facts.append(("Relative error", f"{reference.relative_error:.2g} over all finite values"))
    if kernel.runs:
        native += f"; it failed in {kernel.failures:,} of {kernel.runs:,} runs"
    elif replay.native_reason:
        native += f": {replay.native_reason}"
    yield Prose(replay.conclusion, strong=True)
    facts.append(("The kernel itself", native))
    tried = replay.what_if[:limit]
    is_decided = any(each.cures is not None for each in tried)
    if tried and not is_decided:
        facts.append(("What-ifs", f"undecided: {tried[0].reason}"))
    yield Facts(facts)
    if is_decided:
        rows = [(Code(each.name), _CURES[each.cures], each.reason or "") for each in tried]
        yield Table(("What if", "Cures it", "Why"), rows, [bool(each.cures) for each in tried])
    if notes := [*reference.notes, *kernel.notes]:
        yield Bullets(notes[:limit])


def recipe(report: Report) -> Iterator[Block]:
    """It names no real path, since those hold users' names."""
    record = report.record
    if report.analysis:
        yield Prose(
            "The saved operands run again with no model and no server. "
            + ("They are in this report's bundle." if report.snapshot else "")
        )
        share = ["nanprobe report INCIDENT -o bundle.zip --tensors  # by the reporter, if asked"]
        yield Commands(
            [
                *([] if report.snapshot else share),
                "nanprobe replay bundle.zip                        # reference, kernel, what-ifs",
                "nanprobe replay bundle.zip --script repro.py      # a script without nanprobe",
                "nanprobe minimize bundle.zip -o small.safetensors # the smallest failing case",
            ]
        )
    phases = " and ".join(sorted({request.phase for request in record.batch.affected}))
    traffic = f" The step was {phases}, at KV length {kv_lengths(record)}." if phases else ""
    uptime = record.environment.get("uptime_seconds")
    if isinstance(uptime, int | float):
        traffic += f" It was step {record.step:,}, {_duration(uptime)} after the start."
    if record.environment.get("engine") == "vllm":
        yield Prose(
            f"To try it on a server, start with the options that the record shows.{traffic}"
        )
        yield Commands([_serve_command(record)])
    else:
        yield Prose(f"To see it again, run the model under nanprobe.attach.{traffic}")


def _serve_command(record: Record) -> str:
    environment, words = record.environment, ["vllm", "serve", "MODEL"]
    for key in ("dtype", "kv_cache_dtype"):
        if isinstance(value := environment.get(key), str) and value != "auto":
            words += [f"--{key.replace('_', '-')}", value[:40]]
    if isinstance(parallel := environment.get("parallel"), dict):
        for key, kind in _SIZES.items():
            if type(size := parallel.get(key)) is int and size > 1:
                words += [f"--{kind}-parallel-size", str(size)]
        words += ["--enable-expert-parallel"] * (parallel.get("expert_parallel") is True)
    audit = "NANPROBE_AUDIT=1 " * (record.cause == "mismatch")
    return f"NANPROBE=1 {audit}{shlex.join(words)}"


def _duration(seconds: float) -> str:
    for unit, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
