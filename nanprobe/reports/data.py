"""The JSON objects that `show` and `list` print."""

from dataclasses import asdict
from typing import Any

from nanprobe.incident.store import Incident
from nanprobe.incident.summary import summarize
from nanprobe.triage.ranks import Event


def event_object(event: Event) -> dict[str, Any]:
    return {
        "summary": summarize(event.origin.record),
        "path": str(event.origin.path),
        **asdict(event.origin.record),
        "peers": [_other_rank(each) for each in event.peers],
        "victims": [_other_rank(each) for each in event.victims],
    }


def _other_rank(incident: Incident) -> dict[str, Any]:
    record = incident.record
    return asdict(record.origin) | {
        "id": record.id,
        "cause": record.cause,
        "path": str(incident.path),
    }
