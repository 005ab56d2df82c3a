"""What a report says, section by section."""

import json
from collections.abc import Iterator, Sized

from nanprobe.incident.record import Record
from nanprobe.incident.summary import describe_site
from nanprobe.reports import replay_content
from nanprobe.reports.analysis import Operand
from nanprobe.reports.blocks import Block, Bullets, Code, Facts, Prose, Table
from nanprobe.reports.report import Report

_HEADLINES = {
    "overflow": "Overflow in",
    "bad_input": "NaN or Inf reached",
    "bad_weight": "A bad weight in",
    "cache": "NaN or Inf in the KV cache of",
    "empty_row": "No candidate token after",
    "mismatch": "Wrong values from",
    "manual": "A capture of",
}
MEANINGS = {
    "computed": "The operands were finite, and the output was not.",
    "overflow": "The true value is finite, but beyond the range of the dtype.",
    "bad_input": "The fault arose before this site, in something that was not watched.",
    "bad_weight": "A weight or scale is non-finite, or zero where it divides.",
    "cache": "A live KV slot from an earlier step was already bad.",
    "cache_tail": "Suspected: the live KV slots are finite, and unused ones are not.",
    "padding_leak": "Suspected: the live inputs are finite, and padding rows are not.",
    "empty_row": "A sampler stage left a row of logits with no token to draw.",
    "mismatch": "Every value is finite, but an audit found them too far from the reference.",
    "manual": "This snapshot was asked for. No fault set it off.",
    "unknown": "What was kept cannot decide the cause.",
}
_NO_SNAPSHOT = "This copy of the incident has no snapshot."
_FOR_TRIAGE_ONLY = ("host_id", "gpu_id")


def title(record: Record) -> str:
    model = record.environment.get("model")
    headline = _HEADLINES.get(record.cause, "NaN or Inf in")
    return f"{headline} {describe_site(record.origin)}" + (f", with {model}" if model else "")


def sections(report: Report, limit: int) -> dict[str, list[Block]]:
    """`limit` bounds the length of every list and table."""
    record = report.record
    found = {
        "Finding": _finding(record, limit),
        "Replay": replay_content.result(report, limit),
        "Ranks": _ranks(report, limit),
        "Environment": _environment(record, limit),
        "Batch": _batch(record, limit),
        "Operands": _operands(report, limit),
        "Events before it": _events(report, limit),
        "How to reproduce": replay_content.recipe(report),
        "Not watched": _unwatched(record, limit),
    }
    return {name: blocks for name, each in found.items() if (blocks := list(each))}


def _finding(record: Record, limit: int) -> Iterator[Block]:
    origin, repeats = record.origin, record.repeats
    facts: list[tuple[str, object]] = [
        ("Site", Code(origin.site)),
        ("Backend", Code(origin.backend)),
        ("Last clean site", Code(record.last_clean_site) if record.last_clean_site else "none"),
        ("When", Code(f"step {record.step}, {record.time}")),
    ]
    if origin.model != "target":
        facts.append(("Model", f"{origin.model}; the target verifies its tokens"))
    if repeats.count:
        facts.append(("Repeats", repeats.count))
    for link in record.links[:limit]:
        facts.append((link.relation.replace("_", " ").capitalize(), Code(link.incident)))
    yield Facts([*facts, ("Incident", Code(record.id))])
    if record.evidence:
        yield Bullets(record.evidence[:limit])
        yield from _more(record.evidence, limit, "lines of evidence")


def _ranks(report: Report, limit: int) -> Iterator[Block]:
    if len(report.ranks) > 1:
        rows = [
            (at.rank, role, at.stage, at.order, Code(at.site), Code(cause))
            for role, at, cause in ((r.role, r.record.origin, r.record.cause) for r in report.ranks)
        ]
        yield Table(("Rank", "Role", "Stage", "Launch", "First bad site", "Cause"), rows[:limit])
        yield from _more(rows, limit, "ranks")


def _environment(record: Record, limit: int) -> Iterator[Block]:
    facts: list[tuple[str, object]] = []
    for key, value in record.environment.items():
        if key not in _FOR_TRIAGE_ONLY:
            facts += list(value.items()) if isinstance(value, dict) else [(key, value)]
    facts = [(Code(key), _literal(value)) for key, value in facts if value is not None]
    yield Facts(facts[: limit + 40]) if facts else Prose("The record does not describe it.")


def _batch(record: Record, limit: int) -> Iterator[Block]:
    batch = record.batch
    graph = "no graph" if batch.graph_mode == "none" else f"a {batch.graph_mode} graph"
    purpose = "" if batch.purpose == "serving" else f" This was a {batch.purpose} step."
    yield Prose(
        f"{len(batch.affected):,} of {len(batch.requests):,} requests hit. The step had "
        f"{batch.tokens:,} tokens, {batch.padded_tokens:,} with padding, and {graph}.{purpose}"
    )
    first = sorted(enumerate(batch.requests), key=lambda item: not item[1].affected)[:limit]
    shown = first if len(batch.requests) > 16 else sorted(first, key=lambda item: item[0])
    chunks = batch.context_chunks[:64] if record.origin.kind.startswith("attention") else []
    headings = ["Place", "Request", "Phase", "Query length", "KV length", "Hit"]
    rows = [
        [place, Code(r.id), r.phase, r.query_len, r.kv_len, "yes" if r.affected else "no"]
        + [", ".join(str(chunk.get(r.id, 0)) for chunk in chunks)] * bool(chunks)
        for place, r in shown
    ]
    if rows:
        headings += ["Keys in each context chunk"] * bool(chunks)
        yield Table(headings, rows, [request.affected for _, request in shown])
        yield from _more(batch.requests, limit, "requests")


def _operands(report: Report, limit: int) -> Iterator[Block]:
    status, analysis = report.record.snapshot, report.analysis
    notes = " ".join(status.notes[:limit])
    if analysis is None:
        yield Prose(f"{_NO_SNAPSHOT} {notes}")
        return
    missing = f" It lacks {', '.join(analysis.omitted[:limit])}." if analysis.omitted else ""
    yield Prose(
        f"The operation is {analysis.operation}, and its snapshot is {status.state}.{missing} "
        f"{notes} Shapes and strides are as the kernel got them, and count elements."
    )
    operands = sorted(analysis.operands, key=lambda operand: operand.role == "weight")
    headings = ("Operand", "Role", "Dtype", "Shape", "Strides", "Offset", "Address mod 256", "Kept")
    yield Table(headings, [_operand(each) for each in operands[:limit]])
    yield from _more(operands, limit, "operands")
    if scalars := list(analysis.scalars.items())[: limit + 40]:
        yield Facts([(Code(name), _literal(value)) for name, value in scalars])


def _operand(operand: Operand) -> tuple[object, ...]:
    whole = operand.source or operand
    place = (whole.storage_offset, whole.address_mod_256) if whole is operand.source else ("", "")
    kept = "all" if operand.shape == whole.shape else Code(operand.shape)
    geometry = Code(operand.dtype), Code(whole.shape), Code(whole.strides)
    return Code(operand.name), operand.role, *geometry, *map(str, place), kept


def _events(report: Report, limit: int) -> Iterator[Block]:
    if report.timeline and len(report.timeline.events["step"]):
        events, count = report.timeline.events, min(limit, 12)
        columns = (events[name][-count:].tolist() for name in ("step", "name", "detail"))
        yield Facts(
            [
                (f"After step {step:,}" if step else "Before serving", f"{name} {detail}")
                for step, name, detail in zip(*columns, strict=True)
            ]
        )
        yield from _more(range(len(events["step"])), count, "earlier events")


def _unwatched(record: Record, limit: int) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for gap in record.unwatched:
        by_reason.setdefault(gap.reason, []).append(gap.site)
    lines = [
        f"{', '.join(sites[:3])}{f' and {len(sites) - 3:,} more' * (len(sites) > 3)}: {reason}."
        for reason, sites in by_reason.items()
    ]
    yield Bullets(lines[:limit]) if lines else Prose("No site of this level was left out.")
    yield from _more(lines, limit, "reasons")
    level = record.environment.get("level")
    yield Prose(
        f"{f'The level was {level}. ' * bool(level)}What runs between two sites is seen only by "
        "its effect on the next, and values that are finite but wrong are seen only by an audit."
    )


def _more(items: Sized, limit: int, noun: str) -> Iterator[Block]:
    if len(items) > limit:
        yield Prose(f"{len(items) - limit:,} more {noun} are not listed.")


def _literal(value: object) -> Code:
    return Code(value if isinstance(value, str) else json.dumps(value))
