"""Format version 1 must open for ever. Never regenerate the golden incident after a release."""

import json
import math
from dataclasses import asdict

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.incident.snapshot_file import read_snapshot, snapshot_size, write_snapshot
from nanprobe.incident.store import find_incidents
from nanprobe.incident.timeline import read_timeline
from nanprobe.numerics.formats import DTYPES
from tests.device.harness import same_bits
from tests.helpers import GOLDEN, blame, cli_json, embedded_record

SNAPSHOT = GOLDEN / "snapshot.safetensors"


def is_within(written, read):
    """Later releases may add keys, but must keep all that was written."""
    if isinstance(written, dict):
        return all(key in read and is_within(value, read[key]) for key, value in written.items())
    if isinstance(written, list):
        return len(written) == len(read) and all(map(is_within, written, read))
    return written == read


def test_the_golden_record_opens_whole():
    written = json.loads((GOLDEN / "incident.json").read_text())
    assert is_within(written, cli_json("show", GOLDEN))
    assert is_within(written, asdict(embedded_record(SNAPSHOT)))
    assert (written["format_version"], blame(written)) == (1, ("attention.prefill", 1, "computed"))


def test_the_golden_snapshot_replays():
    snapshot = read_snapshot(SNAPSHOT)
    values = snapshot.tensors["v"].tensor
    assert (values.dtype, values.shape, values.stride()) == (
        torch.bfloat16,
        (23, 4, 128),
        (1024, 256, 1),
    )
    assert (snapshot.bad_rows, snapshot.scalars["causal"]) == ([22], True)
    replay = cli_json("replay", SNAPSHOT)
    assert replay["reference"] == "finite"
    assert replay["reference_details"]["relative_error"] < 0.01


def test_the_golden_timeline_opens():
    timeline, record = read_timeline(GOLDEN / "timeline.h5"), embedded_record(SNAPSHOT)
    assert timeline.steps["step"].tolist() == list(range(1, record.step + 1))
    assert timeline.events["name"].tolist() == ["start", "warm_up"]
    column = timeline.sites["name"].tolist().index(record.origin.site)
    *before, last = timeline.activity["peak"][:, column]
    assert math.isnan(last)
    assert np.isfinite(before).all()
    with h5py.File(GOLDEN / "timeline.h5") as file:
        assert file.attrs["format_version"] == 1


def test_the_reader_in_the_docs_reads_what_nanprobe_reads(monkeypatch):
    page = (GOLDEN.parents[2] / "docs" / "reference" / "format.md").read_text()
    monkeypatch.chdir(GOLDEN)
    exec(page.split("```python")[1].split("```")[0], names := {})
    expected = read_snapshot(SNAPSHOT).tensors
    assert names["tensors"].keys() == expected.keys()
    for name, tensor in names["tensors"].items():
        assert same_bits(tensor, expected[name].tensor)
        assert tensor.stride() == expected[name].tensor.stride()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strides_and_aliasing_survive_the_file(tmp_path, dtype):
    memory = torch.randint(0, 2 if dtype == torch.bool else 256, (480,), dtype=torch.uint8)
    base = memory.view(dtype).view(6, -1)
    tensors = {
        "left": base[:, 1:4],
        "right": base[1:, 3:].T,
        "bytes": memory[13:99],
        "broadcast": base[0, :2].clone().expand(5, 2),
        "empty": base[:0],
    }
    snapshot = Snapshot("module", {name: Saved(each, "input") for name, each in tensors.items()})
    write_snapshot(path := tmp_path / "s.safetensors", snapshot, embedded_record(SNAPSHOT))

    read = {name: saved.tensor for name, saved in read_snapshot(path).tensors.items()}
    for name, tensor in tensors.items():
        assert same_bits(read[name], tensor)
        assert read[name].stride() == tensor.stride()
    for name in ("right", "bytes"):
        distance = tensors[name].data_ptr() - tensors["left"].data_ptr()
        assert read[name].data_ptr() - read["left"].data_ptr() == distance
    assert find_incidents(path).incidents[0].snapshot_path == path
    stored = load_file(path)  # the library's own reader
    assert sum(map(len, stored.values())) == snapshot_size(snapshot)
    assert any(torch.equal(data[-50:], memory[-50:]) for data in stored.values())
