"""What `triage` prints."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from nanprobe.engines.profile import Words, words_of
from nanprobe.incident.ranks import in_utc
from nanprobe.incident.store import Incident
from nanprobe.operations.summary import describe_site
from nanprobe.reports import terminal
from nanprobe.text import counted, duration
from nanprobe.triage import Group, Triage
from nanprobe.triage.hits import counts_of, ranges_of
from nanprobe.triage.statistics import MIN_CASES

_GROUPS_IN_FULL = 10
_VALUES_SHOWN = 3
_PLACES = ("layer", "rank", "gpu", "host")
_OF_SERVERS = ("phase", "rank", "vllm", "sglang", "sglang-kt", "flashinfer")
_STATES = {
    "tested": "No pattern by {}.",
    "too_few": f"Too few independent hits to judge {{}}: it takes at least {MIN_CASES}.",
    "no_baseline": "No healthy baseline for {}. Give whole incident folders, with their .workers.",
}


def triage_object(result: Triage, skipped: list[str]) -> dict[str, Any]:
    groups = [_group_object(group) for group in result.groups]
    return {"groups": groups, "workers": result.workers, "skipped": skipped}


def print_triage(result: Triage) -> None:
    groups = result.groups
    incidents = counted(sum(len(group.events) for group in groups), "incident")
    words = words_of(*(group.record.environment for group in groups))
    workers = counted(result.workers, words.worker)
    terminal.line(f"{incidents} in {counted(len(groups), 'group')}, among {workers}.", "bold")
    if groups[1:]:
        terminal.line()
        terminal.table(
            ("group", "incidents", "hits", "cause", "kind", words.backend, "pattern"),
            (_row(number, group) for number, group in enumerate(groups, 1)),
        )
    for number, group in enumerate(groups[:_GROUPS_IN_FULL], 1):
        terminal.line()
        terminal.line(f"{number}. {_summary(group)}", "bold")
        for pattern in group.patterns:
            terminal.line(f"- {pattern.sentence}", "bold yellow")
        for note in _notes(group):
            terminal.line(f"- {note}")
        terminal.facts(_facts(group))
        terminal.line(f"Next: nanprobe show {shlex.quote(str(_example(group).path))}")
    if groups[_GROUPS_IN_FULL:]:
        terminal.line()
        terminal.line("--json has the details of the other groups.")


def _group_object(group: Group) -> dict[str, Any]:
    origin = group.record.origin
    return {
        "summary": _summary(group),
        "cause": group.record.cause,
        "origin": {"site": group.site, "kind": origin.kind, "backend": origin.backend}
        | {"model": origin.model},
        "incidents": [event.origin.record.id for event in group.events],
        "hits": group.count,
        "reads": group.reads,
        "workers": len(group.workers),
        "first": _time(group.hits[0].time),
        "last": _time(group.hits[-1].time),
        "patterns": [asdict(pattern) for pattern in group.patterns],
        "dimensions": {search.dimension: search.state for search in group.searches},
        "notes": list(_notes(group)),
        "ranges": ranges_of(group.hits),
        "counts": counts_of(group.hits),
        "path": str(_example(group).path),
    }


def _row(number: int, group: Group) -> tuple[object, ...]:
    origin = group.record.origin
    names = (_name(each.dimension, _words(group)) for each in group.patterns)
    found = ", ".join(dict.fromkeys(names)) or "-"
    counts = f"{len(group.events):,}", f"{group.count:,}"
    return number, *counts, group.record.cause, origin.kind, origin.backend, found


def _summary(group: Group) -> str:
    origin = group.record.origin
    site = describe_site(replace(origin, site=group.site)).removeprefix("the ")
    site += " in the draft model" if origin.model == "draft" else ""
    hits, incidents = counted(group.count, "hit"), counted(len(group.events), "incident")
    workers = counted(len(group.workers), _words(group).worker)
    return f"{site}, cause {group.record.cause}: {hits} in {incidents} on {workers}."


def _notes(group: Group) -> Iterator[str]:
    words = _words(group)
    found = {pattern.dimension for pattern in group.patterns}
    found |= set() if words.is_server else {"rank"}
    rest = [search for search in group.searches if search.dimension not in found]
    for state, sentence in _STATES.items():
        if names := [_name(each.dimension, words) for each in rest if each.state == state]:
            yield sentence.format(" or ".join(filter(None, (", ".join(names[:-1]), names[-1]))))
    if group.count >= MIN_CASES and not group.patterns:
        yield from _one_place(group)
    if group.reads:
        yield f"The KV blocks that it spoilt were read in {counted(group.reads, 'later hit')}."
    if spoilt := group.spoilt_workers:
        yield f"{counted(spoilt, words.worker)} had more hits than healthy traffic after the first."
    if group.count > len(group.hits):
        yield f"Details are of {len(group.hits):,} hits: an incident keeps its last repeats only."


def _one_place(group: Group) -> Iterator[str]:
    """Mention that all hits were in one place. That is worth knowing, though it proves nothing."""
    gpus = {life.gpu for life in group.workers}
    gpu = gpus.pop() if len(gpus) == 1 else None
    if len(group.workers) == 1:
        where = f"on one GPU, {gpu}, in one process" if gpu else "in one process"
        yield f"All were {where}. Restart it to tell the hardware from the process's state."
    elif gpu:
        yield f"All were on one GPU, {gpu}, but too little is known of others to blame it."


def _facts(group: Group) -> Iterator[tuple[str, str]]:
    words = _words(group)
    yield "site", group.site
    yield "seen", _span(_time(group.hits[0].time), _time(group.hits[-1].time))
    for name, (low, high) in ranges_of(group.hits).items():
        if name == "uptime_seconds":
            yield "uptime", _span(duration(low), duration(high))
        else:
            yield _name(name, words), _span(low, high)
    shared = []
    for name, counts in counts_of(group.hits).items():
        if name in _OF_SERVERS and not words.is_server:
            continue
        if len(counts) == 1 and name not in ("phase", *_PLACES):
            shared.append(f"{name} {next(iter(counts))}")
        else:
            shown = [f"{value} ({count:,})" for value, count in counts.items()][:_VALUES_SHOWN]
            more = f" and {len(counts) - len(shown):,} more" if len(counts) > len(shown) else ""
            yield _name(name, words), ", ".join(shown) + more
    if shared:
        yield "all with", ", ".join(shared)


def _example(group: Group) -> Incident:
    """Pick the earliest incident that can be replayed, if any can."""
    origins = [event.origin for event in group.events]
    return next((each for each in origins if each.snapshot_path), origins[0])


def _words(group: Group) -> Words:
    return words_of(group.record.environment)


def _name(dimension: str, words: Words) -> str:
    names = {"kv_len": words.length, "phase": words.phase, "batch_size": "batch size", "gpu": "GPU"}
    return names.get(dimension, dimension)


def _span(first: object, last: object) -> str:
    return str(first) if first == last else f"{first} to {last}"


def _time(seconds: float) -> str:
    return in_utc(int(seconds)).isoformat()
