"""What a report says, section by section."""

import json
from collections.abc import Iterator, Sized

from nanprobe.engines.profile import words_of
from nanprobe.incident import Role
from nanprobe.incident.record import Record
from nanprobe.operations import kind_named
from nanprobe.operations.summary import describe_containment, describe_site, kv_lengths, wording_of
from nanprobe.reports.analysis import Operand
from nanprobe.reports.batch import describe_batch, request_columns
from nanprobe.reports.blocks import Block, Bullets, Code, Facts, Prose, Table
from nanprobe.reports.mitigation import mitigation
from nanprobe.reports.recipe import recipe
from nanprobe.reports.report import Report
from nanprobe.text import capitalized, listed

_NO_SNAPSHOT = "This copy of the incident has no snapshot."
_NOT_FOR_READERS = ("host_id", "gpu_id", "alternatives", "block_size_given", "has_draft_model")
_CURES = {True: "yes", False: "no", None: "unknown"}


def title(record: Record) -> str:
    """Name the kernel, the architecture and the length, by which a maintainer searches."""
    environment, lengths = record.environment, kv_lengths(record)
    # The model's own name is only that of its folder, which is often "model" or a hash.
    context = [
        str(environment.get("checkpoint_architecture") or environment.get("architecture") or ""),
        lengths and f"at {words_of(environment).length} {lengths}",
    ]
    what = f"{wording_of(record).headline} {describe_site(record.origin)}"
    return ", ".join(filter(None, (what, " ".join(filter(None, context)))))


def sections(report: Report, limit: int) -> dict[str, list[Block]]:
    """Build the report's sections. `limit` bounds the length of every list and table."""
    record = report.record
    found = {
        "Finding": _finding(record, limit),
        "Replay": _replay(report, limit),
        "Ranks": _ranks(report, limit),
        "Later requests that read it": _readers(report),
        "Environment": _environment(record, limit),
        "Batch": _batch(record, limit),
        "Operands": _operands(report, limit),
        "Events before it": _events(report, limit),
        "How to reproduce": recipe(report),
        "Until it is fixed": _mitigation(record),
        "Not watched": _unwatched(record, limit),
    }
    return {name: blocks for name, each in found.items() if (blocks := list(each))}


def _finding(record: Record, limit: int) -> Iterator[Block]:
    origin, repeats, words = record.origin, record.repeats, words_of(record.environment)
    facts: list[tuple[str, object]] = [
        ("Site", Code(origin.site)),
        (capitalized(words.backend), Code(origin.backend)),
        ("Last clean site", Code(record.last_clean_site) if record.last_clean_site else "none"),
        ("When", Code(f"{words.step} {record.step}, {record.time}")),
    ]
    if origin.model != "target":
        facts.append(("Model", f"{origin.model}; the target verifies its tokens"))
    if repeats.count:
        facts.append(("Repeats", repeats.count))
    if record.contained:
        facts.append(("Contained", describe_containment(record.contained)))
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


def _readers(report: Report) -> Iterator[Block]:
    if report.readers:
        yield Prose("This fault left NaN in the KV cache, and these incidents only read it.")
        records = (each.record for each in report.readers)
        rows = [(Code(r.id), Code(r.origin.site), r.repeats.count) for r in records]
        yield Table(("Incident", "Site", "Repeats"), rows)


def _environment(record: Record, limit: int) -> Iterator[Block]:
    facts: list[tuple[str, object]] = []
    for key, value in record.environment.items():
        if key not in _NOT_FOR_READERS:
            facts += list(value.items()) if isinstance(value, dict) else [(key, value)]
    unset = [key for key, value in facts if value is None]
    facts = [(Code(key), _literal(value)) for key, value in facts if value is not None]
    yield Facts(facts[: limit + 40]) if facts else Prose("The record does not describe it.")
    if unset:
        yield Prose(f"Not set: {listed(unset, limit + 40)}.")


def _batch(record: Record, limit: int) -> Iterator[Block]:
    batch, words = record.batch, words_of(record.environment)
    purpose = "" if batch.purpose == "serving" else f" This was a {batch.purpose} step."
    yield Prose(
        f"{len(batch.affected):,} of {len(batch.requests):,} {words.request}s hit. "
        f"The {words.step} had {describe_batch(record)}.{purpose}"
    )
    first = sorted(enumerate(batch.requests), key=lambda item: not item[1].affected)[:limit]
    shown = first if len(batch.requests) > 16 else sorted(first, key=lambda item: item[0])
    chunks = batch.context_chunks[:64] if kind_named(record.origin.kind).has_context_chunks else []
    columns = request_columns(record)
    headings = ["Place", *map(capitalized, (words.request, *columns))]
    rows = [
        [place, Code(r.id), *(cell(r) for cell in columns.values())]
        + ([", ".join(str(chunk.get(r.id, 0)) for chunk in chunks)] if chunks else [])
        for place, r in shown
    ]
    if rows:
        headings += ["Keys in each context chunk"] if chunks else []
        yield Table(headings, rows, [request.affected for _, request in shown])
        yield from _more(batch.requests, limit, f"{words.request}s")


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
    operands = sorted(analysis.operands, key=lambda operand: operand.role == Role.WEIGHT)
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
        noun = words_of(report.record.environment).step
        yield Facts(
            [
                (f"After {noun} {step:,}" if step else f"Before {noun} 1", f"{name} {detail}")
                for step, name, detail in zip(*columns, strict=True)
            ]
        )
        yield from _more(range(len(events["step"])), count, "earlier events")


def _mitigation(record: Record) -> Iterator[Block]:
    if lines := mitigation(record):
        yield Bullets(lines)


def _unwatched(record: Record, limit: int) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for gap in record.unwatched:
        by_reason.setdefault(gap.reason, []).append(gap.site)
    lines = [f"{listed(sites, 3)}: {reason}." for reason, sites in by_reason.items()]
    yield Bullets(lines[:limit]) if lines else Prose("No site of this level was left out.")
    yield from _more(lines, limit, "reasons")
    level = record.environment.get("level")
    audit = "seen only by an audit" if words_of(record.environment).is_server else "not seen"
    yield Prose(
        f"{f'The level was {level}. ' if level else ''}What runs between two sites is seen only by "
        f"its effect on the next, and values that are finite but wrong are {audit}."
    )


def _more(items: Sized, limit: int, noun: str) -> Iterator[Block]:
    if len(items) > limit:
        yield Prose(f"{len(items) - limit:,} more {noun} are not listed.")


def _literal(value: object) -> Code:
    return Code(value if isinstance(value, str) else json.dumps(value))


def _replay(report: Report, limit: int) -> Iterator[Block]:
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
