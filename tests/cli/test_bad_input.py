"""Bad input gets exit 2 and its cause."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.helpers import GOLDEN, cli_json, run_cli

SNAPSHOT = GOLDEN / "snapshot.safetensors"


def refusal(*arguments):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def edited_snapshot(path, edit):
    with safe_open(SNAPSHOT, "pt") as file:
        metadata = file.metadata()
    edit(index := json.loads(metadata["nanprobe.snapshot"]))
    save_file(load_file(SNAPSHOT), path, metadata | {"nanprobe.snapshot": json.dumps(index)})
    return path


@pytest.mark.parametrize("command", ["list", "show", "replay"])
def test_a_path_that_does_not_exist(tmp_path, command):
    assert f"{tmp_path / 'nope'} does not exist" in refusal(command, tmp_path / "nope")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"format_version": 1, "step": NaN}', "not valid JSON"),
        ("[1]", "not a nanprobe record"),
        ('{"format_version": 1}', "id is missing"),
        ('{"format_version": 2}', "Upgrade nanprobe"),
    ],
    ids=["empty", "nested", "nan", "foreign", "incomplete", "newer"],
)
def test_a_bad_record(make_incident, text, cause):
    (make_incident() / "incident.json").write_text(text)
    folder = make_incident("good").parent
    assert cause in refusal("show", folder / "incident")
    assert [each["id"] for each in cli_json("list", folder)] == ["good"]
    assert "Skipped:" in run_cli("list", folder).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step": "7"}, "step should be int"),
        ({"time": "noon"}, "ISO 8601"),
        ({"batch": None}, "not null"),
        ({"links": [{"relation": "x", "incident": 3}]}, "links[0].incident should be str"),
        ({"step": 1 << 63}, "does not fit in 64 bits"),
        ({"environment": {"a": json.loads("[" * 40 + "]" * 40)}}, "nested more than 32 deep"),
    ],
)
def test_a_wrong_type_is_named(make_incident, change, cause):
    assert cause in refusal("show", make_incident(**change))


@pytest.mark.parametrize("size", [0, 5, 1000, -1])
def test_a_snapshot_cut_short(tmp_path, size):
    (path := tmp_path / "cut.safetensors").write_bytes(SNAPSHOT.read_bytes()[:size])
    assert "cannot be read as a snapshot" in refusal("replay", path)


def test_somebody_elses_safetensors(tmp_path):
    save_file({"weight": torch.ones(2)}, path := tmp_path / "model.safetensors")
    assert "not one of nanprobe's" in refusal("replay", path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"strides": [1 << 30, 192, 1]}, "does not lie within"),
        ({"offset": 1}, "does not lie within"),
        ({"strides": [-1, 192, 1]}, "out of range"),
        ({"shape": [1 << 40, 4, 192], "strides": [0, 192, 1]}, "far more elements"),
        ({"source": {"shape": [-1], "strides": [1]}}, "out of range"),
        ({"strides": [1]}, "one stride for each"),
        ({"dtype": "os.system"}, "unknown dtype"),
        ({"storage": "absent"}, "which the file lacks"),
    ],
)
def test_a_view_that_lies(tmp_path, change, cause):
    path = edited_snapshot(tmp_path / "s", lambda index: index["tensors"]["q"].update(change))
    assert cause in refusal("replay", path)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda index: index.update(operation="os.system"), "no reference for"),
        (lambda index: index["tensors"].pop("k"), "does not hold k"),
        (lambda index: index["tensors"]["k"].update(first_row=9), "points outside"),
        (lambda index: index["scalars"].update(softmax_scale="big"), "do not fit together"),
    ],
)
def test_operands_that_cannot_run_give_no_verdict(tmp_path, edit, reason):
    replay = cli_json("replay", edited_snapshot(tmp_path / "s", edit))
    assert replay["reference"] == "unavailable"
    assert reason in replay["conclusion"]


def test_an_incident_without_its_snapshot(make_incident):
    (folder := make_incident()).joinpath("snapshot.safetensors").unlink()
    assert "missing from this copy" in run_cli("show", folder).stdout
    assert cli_json("replay", folder)["reference"] == "unavailable"
