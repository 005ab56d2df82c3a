"""Bundles. Version 1 must open for ever: never regenerate the golden ones after a release."""

import json
import shutil
import zipfile

import pytest
import torch

from nanprobe.incident import streams
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.incident.store import find_incidents
from nanprobe.incident.timeline import read_timeline
from tests.device.harness import same_bits
from tests.helpers import GOLDEN, blame, cli_json, run_cli
from tests.incident.test_format import is_within
from tests.reports.incidents import (
    BUNDLE,
    RECORD,
    SAMPLER_BUNDLE,
    members,
    report,
    small,
    write,
    zipped,
)

DECODE = ("attention.decode", 1, "computed")


def test_the_golden_bundles_open():
    shown = cli_json("show", BUNDLE)
    assert (blame(shown), shown["origin"]["rank"]) == (DECODE, 1)
    assert [(each["rank"], each["cause"]) for each in shown["victims"]] == [(0, "bad_input")]
    assert cli_json("show", shown["path"])["id"] == shown["id"]
    assert "left out of the bundle" in cli_json("replay", BUNDLE)["conclusion"]
    details = cli_json("replay", SAMPLER_BUNDLE)["reference_details"]
    assert details["first_bad_stage"] == "bad_words"


@pytest.mark.slow
def test_a_bundle_without_tensors_keeps_what_was_learnt_from_them(tmp_path):
    again = report(BUNDLE, tmp_path / "again.zip")
    old, new = members(BUNDLE), members(again)
    assert old.keys() == new.keys()
    [name] = (each for each in old if each.endswith("analysis.json"))
    assert is_within(json.loads(old[name]), json.loads(new[name]))
    assert "the kernel is at fault" in new["report.md"].decode()
    assert "`[8, 2, 512]` | `[1024, 512, 1]`" in new["report.md"].decode()
    assert new["report.html"].count(b"<svg") == 4
    assert cli_json("show", again)["snapshot"] == cli_json("show", BUNDLE)["snapshot"]
    timeline = read_timeline(find_incidents(again).incidents[0].timeline_path)
    assert timeline.steps["step"][-1] == cli_json("show", again)["step"]


def test_tensors_go_in_only_when_asked_and_with_a_warning(tmp_path):
    source = GOLDEN / "snapshot.safetensors"
    plain = run_cli("report", source, "-o", tmp_path / "plain.zip")
    assert plain.stderr == ""
    assert not any(name.endswith("safetensors") for name in members(tmp_path / "plain.zip"))

    full = run_cli("report", source, "-o", bundle := tmp_path / "full.zip", "--tensors", "--json")
    assert "can reveal prompts" in full.stderr
    assert "minimize" not in full.stderr
    assert json.loads(full.stdout)["tensors"]
    bundled = read_snapshot(find_incidents(bundle).incidents[0].snapshot_path).tensors
    for name, saved in read_snapshot(source).tensors.items():
        assert same_bits(bundled[name].tensor, saved.tensor)
        assert bundled[name].tensor.stride() == saved.tensor.stride()
    assert cli_json("replay", bundle) == cli_json("replay", source)


@pytest.mark.slow
def test_a_bundle_too_large_for_github_points_to_minimize(tmp_path):
    noise = torch.randint(0, 256, (25_100_000,), dtype=torch.uint8)
    folder = write(tmp_path / "in", RECORD, Snapshot("module", {"input": Saved(noise, "input")}))
    result = run_cli("report", folder, "-o", tmp_path / "big.zip", "--tensors")
    assert "over GitHub's 25 MB. Run `nanprobe minimize" in result.stderr


def test_a_large_snapshot_of_zeros_is_not_taken_for_a_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FREE_BYTES", 1 << 20)
    zeros = Saved(torch.zeros(1 << 21), "input")
    folder = write(tmp_path / "in", RECORD, Snapshot("module", {"input": zeros}))
    bundle = report(folder, tmp_path / "out.zip", "--tensors")
    assert cli_json("show", bundle)["id"] == RECORD.id
    assert "expands to" in run_cli("show", zipped(tmp_path / "b.zip", members(bundle))).stderr


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"bug report (2)/bug report/{name}",
        lambda name: f"bug/{name}".replace("/", "\\"),
        lambda name: f"./{name}",
    ],
    ids=["folders", "backslashes", "dot"],
)
def test_a_bundle_that_a_desktop_zipped_again(tmp_path, rename):
    contents = {rename(name): data for name, data in members(SAMPLER_BUNDLE).items()}
    litter = {"__MACOSX/bug/._incident.json": b"\0\5\26\7", ".DS_Store": b"\0", "empty/": b""}
    path = zipped(tmp_path / "Archive copy.ZIP", contents | litter, zipfile.ZIP_STORED)
    assert cli_json("replay", path) == cli_json("replay", SAMPLER_BUNDLE)
    assert run_cli("list", path).stderr == ""


def test_an_unzipped_bundle_and_a_folder_of_bundles(tmp_path):
    shutil.unpack_archive(BUNDLE, tmp_path / "unzipped here")
    assert blame(cli_json("show", tmp_path / "unzipped here")) == DECODE
    shutil.copy(BUNDLE, tmp_path)
    shutil.copy(SAMPLER_BUNDLE, tmp_path)
    zipped(tmp_path / "holiday.zip", {"beach.jpg": b"sand"})
    (tmp_path / "cut.zip").write_bytes(BUNDLE.read_bytes()[:999])
    result = run_cli("list", tmp_path, "--json")
    listed = {each["cause"]: each["path"] for each in json.loads(result.stdout)}
    assert listed.keys() == {"computed", "empty_row"}
    assert "unzipped here" in listed["computed"]
    assert [line.split()[1] for line in result.stderr.splitlines()] == [str(tmp_path / "cut.zip")]


def test_a_lone_snapshot_zipped_to_be_attached(tmp_path):
    snapshot = (GOLDEN / "snapshot.safetensors").read_bytes()
    path = zipped(tmp_path / "a.zip", {"small.safetensors": snapshot, "._small.safetensors": "x"})
    assert cli_json("replay", cli_json("show", path)["path"])["reference"] == "finite"
    assert run_cli("list", path).stderr == ""


def test_records_are_read_without_touching_the_snapshot(tmp_path):
    contents = members(SAMPLER_BUNDLE)
    contents |= {name: b"junk" for name in contents if name.endswith(("safetensors", "h5"))}
    path = zipped(tmp_path / "b.zip", contents)
    assert len(cli_json("triage", path)["groups"]) == 1
    assert run_cli("replay", path).exit_code == 2


def test_a_strangers_id_names_no_path_in_a_bundle(tmp_path):
    bundle = report(small(tmp_path / "in", id="../../x"), tmp_path / "out.zip")
    assert "incidents/unnamed.0/incident.json" in members(bundle)


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("old.md", [], "pass --force"),
        ("new.pdf", [], "must end in .md, .html or .zip"),
        ("new.md", ["--tensors"], "Only a zip can hold tensors"),
        ("no/new.md", [], "not a writable folder"),
    ],
)
def test_bad_usage_loses_nothing(tmp_path, output, options, cause):
    (tmp_path / "old.md").write_text("mine")
    result = run_cli("report", GOLDEN, "-o", tmp_path / output, *options)
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_force_replaces_the_output(tmp_path):
    (output := tmp_path / "old.md").write_text("mine")
    assert report(small(tmp_path / "in"), output, "--force").read_text().startswith("# NaN")
