"""Whatever is done to a file, a command either works or exits with 2."""

import json
import re
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nanprobe.incident.timeline import Timeline
from nanprobe.reports.figures.peaks import peaks_figure
from tests.helpers import GOLDEN, run_cli
from tests.reports import incidents
from tests.reports.incidents import BUNDLE, SAMPLER_BUNDLE, members, zipped

pytestmark = pytest.mark.slow
NUMBERS = st.sampled_from([0, -1, 1, 2, 7, 1 << 20, 1 << 39, (1 << 63) - 1, -(1 << 63), 1 << 70])
WORDS = st.sampled_from(["", " ", "output", "sampler", "manual", "int64", "\ud800", "N" * 300])
LEAVES = NUMBERS | WORDS | st.sampled_from([None, True, False, 0.5, 1e308, [], {}, [[1]]])
RECORD = (GOLDEN / "incident.json").read_bytes()
[ANALYSIS] = (data for name, data in members(BUNDLE).items() if name.endswith("analysis.json"))
[SAMPLER] = (data for name, data in members(SAMPLER_BUNDLE).items() if "safetensors" in name)
SNAPSHOTS = [(GOLDEN / "snapshot.safetensors").read_bytes(), SAMPLER]


def places(value):
    """Every container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def edited(draw, text):
    """Mostly with values of the right type, which get past the decoder."""
    value = json.loads(text)
    for _ in range(draw(st.integers(1, 3))):
        holder, key = draw(st.sampled_from(list(places(value))))
        alike = {int: NUMBERS, str: WORDS}.get(type(holder[key]), LEAVES)
        if (choice := draw(st.integers(0, 7))) == 7:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(draw(LEAVES if choice == 6 else alike)))
    return json.dumps(value).encode()


@st.composite
def corrupted(draw, data, within=None):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        at, junk = (
            draw(st.integers(0, within or len(data))),
            draw(st.binary(min_size=1, max_size=8)),
        )
        data[at : at + len(junk)] = junk
    return bytes(data)


@st.composite
def with_edited_index(draw):
    data = draw(st.sampled_from(SNAPSHOTS))
    end = 8 + struct.unpack_from("<Q", data)[0]
    metadata = (header := json.loads(data[8:end]))["__metadata__"]
    metadata["nanprobe.snapshot"] = draw(edited(metadata["nanprobe.snapshot"])).decode()
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + data[end:]


def survives(files, *options):
    with tempfile.TemporaryDirectory() as name:
        for file, data in files.items():
            (Path(name) / file).write_bytes(data)
        assert run_cli("show", name).exit_code in (0, 2)
        output = Path(name) / "out.zip"
        assert run_cli("report", name, "-o", output, *options).exit_code in (0, 2)
        if output.exists():
            assert run_cli("show", output, "--json").exit_code == 0


@given(edited(RECORD) | corrupted(RECORD))
def test_records(record):
    survives({"incident.json": record})


@settings(max_examples=30)
@given(edited(ANALYSIS))
def test_analyses(analysis):
    survives({"incident.json": RECORD, "analysis.json": analysis})


@given(with_edited_index() | corrupted(SAMPLER, within=400))
def test_snapshots(snapshot):
    survives({"incident.json": RECORD, "snapshot.safetensors": snapshot}, "--tensors")


@settings(max_examples=5)  # each starts a process
@given(corrupted((GOLDEN / "timeline.h5").read_bytes()))
def test_timelines(timeline):
    survives({"incident.json": RECORD, "timeline.h5": timeline})


@given(st.integers(0, 4), st.integers(0, 30), st.data())
def test_any_numbers_in_a_timeline_can_be_drawn(steps, sites, data):
    def column(kind, *shape):
        return data.draw(arrays(kind, shape))

    names = np.array([f"site{place % 7}" for place in range(sites)], str)
    timeline = Timeline(
        {"step": column("i8", steps)},
        {"name": names, "kind": names, "layer": column("i8", sites)},
        {"step": column("i8", 2)},
        {"peak": column("f8", steps, sites), "order": column("i4", steps, sites)},
    )
    svg = peaks_figure(incidents.RECORD, timeline).svg
    assert bool(svg) == (timeline.activity["order"] > 0).any()
    assert not re.search(r'(?:[xy]\d?="|[MHV])-?(?:nan|inf)', svg or "")


@given(st.data())
def test_zips(tmp_path, data):
    manifest = '{"format_version": 1, "origin": "", "files": ["a/incident.json"]}'
    contents = {"nanprobe-bundle.json": manifest, "a/incident.json": RECORD}
    survives({"b.zip": data.draw(corrupted(zipped(tmp_path / "b.zip", contents).read_bytes()))})
