"""Writes a bundle: both reports, and the incident as far as it may be shared."""

import json
import re
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from nanprobe.incident import SnapshotState, files, streams
from nanprobe.incident.bundle import ANALYSIS, BUNDLE_VERSION, MANIFEST, Manifest
from nanprobe.incident.snapshot_file import snapshot_pieces, snapshot_size
from nanprobe.incident.timeline import timeline_bytes
from nanprobe.reports.markdown import render_markdown
from nanprobe.reports.page import render_page
from nanprobe.reports.report import Report, with_note

_Members = dict[str, Iterable[bytes | memoryview]]
_WRITTEN = (SnapshotState.COMPLETE, SnapshotState.PARTIAL)
_LEFT_OUT = "It was left out of the bundle"
_WHY = "which holds one only if it is made with --tensors, and then only the first failing rank's."


def write_bundle(path: Path, report: Report) -> None:
    incidents = _incident_files(report)
    manifest = Manifest(BUNDLE_VERSION, report.record.id, list(incidents))
    members: _Members = {
        MANIFEST: [_json(asdict(manifest))],
        "report.md": [render_markdown(report).encode()],
        "report.html": [render_page(report).encode()],
        **incidents,
    }
    # A large snapshot of mostly zeros would deflate so well that no reader would trust it.
    is_large = bool(report.snapshot and snapshot_size(report.snapshot) > streams.FREE_BYTES * 0.75)
    # Activations hardly deflate, so a higher level only takes longer.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        for name, pieces in members.items():
            # Either way a member is dated 1980, and names no owner.
            is_stored = is_large and name.endswith(files.SNAPSHOT)
            member = zipfile.ZipInfo(name) if is_stored else name
            with bundle.open(member, "w", force_zip64=is_stored) as file:
                for piece in pieces:
                    file.write(piece)


def _incident_files(report: Report) -> _Members:
    members: _Members = {}
    for place, rank in enumerate([*report.ranks, *report.readers]):
        record, is_origin = rank.record, place == 0
        # An id is a stranger's text, and must not lead out of the folder that it is unzipped in.
        is_safe = re.fullmatch(r"\w[\w-]{0,99}", record.id, re.ASCII)
        folder = f"incidents/{record.id if is_safe else f'unnamed.{place}'}"
        if is_origin and report.snapshot:
            members[f"{folder}/{files.SNAPSHOT}"] = snapshot_pieces(report.snapshot, record)
        elif record.snapshot.state in _WRITTEN and _LEFT_OUT not in " ".join(record.snapshot.notes):
            record = with_note(record, f"{_LEFT_OUT}, {_WHY}")
        members[f"{folder}/{files.RECORD}"] = [record.to_json().encode()]
        if rank.timeline:
            members[f"{folder}/{files.TIMELINE}"] = [timeline_bytes(rank.timeline)]
        if is_origin and report.analysis:
            members[f"{folder}/{ANALYSIS}"] = [_json(asdict(report.analysis))]
    return members


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"
