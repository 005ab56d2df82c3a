"""What `check` prints."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanprobe.check import Checked
from nanprobe.check.request_ids import Match
from nanprobe.incident.ranks import Event
from nanprobe.operations.summary import summarize
from nanprobe.reports import terminal

_SHOWN = 5
_HEADLINES = {
    "yes": "yes: this shows a numerical fault.",
    "possible": "possible: this could be a numerical fault.",
    "no": "no: this shows none of the known signs of a numerical fault.",
}
_THINK_TAG = (
    "A reply closes a think tag that it never opened. That is a matter of the chat template or "
    "the reasoning parser: the template opens the tag in the prompt, so the server needs the "
    "model's --reasoning-parser. If it has one, check --chat-template, and that the request's "
    "chat_template_kwargs switch thinking the way that the parser expects."
)
_NO_TIE = "Neither a request's id nor a reply's time in this file leads to an incident."


def advice(checked: Checked, folder: Path, events: Sequence[Event]) -> list[str]:
    lines = [_THINK_TAG] if checked.has_stray_think_tag else []
    if checked.numerical == "no" or checked.findings:
        return lines
    if not events:
        return [
            *lines,
            f"{folder} holds no incident. If the server ran under NANPROBE=1, give its folder "
            "with --incidents. If not, restart it with that, to record the next fault.",
        ]
    for origin in (event.origin for event in checked.nearby[:_SHOWN]):
        lines.append(
            f"No id ties it to the reply, but incident {origin.record.id} struck at about that "
            f"time. {summarize(origin.record)} Next: nanprobe show {shlex.quote(str(origin.path))}"
        )
    if checked.nearby and not checked.nearby[_SHOWN:]:
        return lines
    why = "More incidents struck then." if checked.nearby else _NO_TIE
    return [*lines, f"{why} Compare times with: nanprobe list {shlex.quote(str(folder))}"]


def check_object(checked: Checked, advice: list[str]) -> dict[str, Any]:
    return {
        "numerical": checked.numerical,
        "symptoms": [asdict(symptom) for symptom in checked.symptoms],
        "incidents": [_finding_object(*each) for each in checked.findings.items()],
        "advice": advice,
    }


def print_check(checked: Checked, advice: list[str]) -> None:
    terminal.line(_HEADLINES[checked.numerical], "bold")
    for symptom in checked.symptoms:
        where = f"line {symptom.line}"
        if symptom.count > 1:
            where += f", and {symptom.count - 1:,} more"
        lines = [symptom.detail, symptom.meaning]
        if symptom.replies:
            lines.append(f"In {', '.join(symptom.replies)}")
        terminal.section(f"{symptom.name} ({where})", lines)
    for event, requests in list(checked.findings.items())[:_SHOWN]:
        origin = event.origin
        terminal.section(f"Incident {origin.record.id}", list(_describe(event, requests)))
        terminal.line(f"Next: nanprobe show {shlex.quote(str(origin.path))}")
    if (hidden := len(checked.findings) - _SHOWN) > 0:
        terminal.line(f"and {hidden:,} more incidents; --json lists them all")
    terminal.section("Where to look", advice)


def _describe(event: Event, requests: dict[str, Match]) -> Iterator[str]:
    record = event.origin.record
    yield summarize(record)
    matches = list(requests.values())
    for _, request, step, time, reader in matches[:_SHOWN]:
        verb = "It hit" if step == record.step or record.feeds else "A repeat of it hit"
        verb = "KV blocks that it spoilt were read by" if reader else verb
        yield f"{verb} {request.id} in a {request.phase} at KV length {request.kv_len}, at {time}."
    if matches[_SHOWN:]:
        yield f"And {len(matches) - _SHOWN:,} more requests."


def _finding_object(event: Event, requests: dict[str, Match]) -> dict[str, Any]:
    origin = event.origin
    return {
        "id": origin.record.id,
        "path": str(origin.path),
        "summary": summarize(origin.record),
        "requests": [
            {"id": request.id, "phase": request.phase, "kv_len": request.kv_len}
            | {"step": step, "time": time, "reader": reader.origin.record.id if reader else None}
            for _, request, step, time, reader in requests.values()
        ],
    }
