"""Choosing incidents: by id, with --latest, and with --since."""

import gzip
import shutil
import tarfile
from datetime import UTC, datetime, timedelta

import pytest

from tests.helpers import GOLDEN, cli_json, run_cli
from tests.reports.incidents import BUNDLE

OLD = "20200101T000000Z-step5-rank0-0ba4ab"
NEW = "20200301T000000Z-step7-rank0-0b77cc"


def repeated_at(time):
    return {"count": 1, "recent": [{"step": 9, "time": time.isoformat(), "requests": []}]}


@pytest.fixture
def now():
    return datetime.now(UTC)


@pytest.fixture
def folder(make_incident, monkeypatch, now):
    """The default folder. The older incident struck again an hour ago."""
    make_incident(NEW, time="2020-03-01T00:00:00+00:00", step=7)
    repeats = repeated_at(now - timedelta(hours=1))
    root = make_incident(OLD, time="2020-01-01T00:00:00+00:00", repeats=repeats).parent
    monkeypatch.setenv("NANPROBE_DIR", str(root))
    return root


def refusal(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 2, result.output
    return result.stderr


@pytest.mark.parametrize("part", [NEW, "0b77cc", "step7", "20200301"])
def test_an_id_or_a_unique_part(folder, part):
    assert cli_json("show", part)["id"] == NEW


def test_every_command_takes_one(folder, tmp_path):
    assert [each["id"] for each in cli_json("list", "77cc")] == [NEW]
    assert cli_json("replay", "77cc")["id"] == NEW
    assert cli_json("report", "77cc", "-o", tmp_path / "r.md", "--no-replay")["id"] == NEW
    assert [each["incidents"] for each in cli_json("triage", "77cc")["groups"]] == [[NEW]]
    assert cli_json("status", "77cc")["path"] == str(folder)
    snapshot = folder / NEW / "snapshot.safetensors"
    assert "is the snapshot to be" in refusal("minimize", "77cc", "-o", snapshot, "--force")


def test_an_ambiguous_part_lists_the_candidates(folder):
    assert f"2 incidents in {folder}: {OLD}, {NEW}. Give more" in refusal("show", "rank0-0b")


def test_a_whole_id_wins_over_its_minimised_copy(folder, make_incident):
    make_incident(f"{NEW}-minimized", step=1)
    assert cli_json("show", NEW)["id"] == NEW
    assert cli_json("show", "0b77cc-minimized")["id"] == f"{NEW}-minimized"


def test_a_path_that_exists_wins(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / OLD, "0b77cc")
    assert cli_json("show", "0b77cc")["id"] == OLD


def test_an_id_in_another_folder(folder, tmp_path, monkeypatch):
    moved = shutil.move(folder, tmp_path / "hosts" / "one")
    assert "give FOLDER/0b77cc" in refusal("show", "0b77cc")
    assert cli_json("show", tmp_path / "hosts" / "0b77cc")["id"] == NEW
    monkeypatch.chdir(moved)
    assert cli_json("show", "0b77cc")["id"] == NEW


def test_a_victims_id_leads_to_the_origin_also_in_a_bundle():
    origin = cli_json("show", BUNDLE)
    victim = BUNDLE / origin["victims"][0]["id"][-6:]
    assert "not the origin" in run_cli("show", victim).stderr
    assert (
        cli_json("show", victim)["id"] == cli_json("show", BUNDLE / "step23")["id"] == origin["id"]
    )


def test_latest_goes_by_the_last_repeat(folder, make_incident, now):
    assert cli_json("show", "--latest")["id"] == OLD
    make_incident("just-now", time=now.isoformat(), step=99)
    assert [cli_json(each, "--latest")["id"] for each in ("show", "replay")] == ["just-now"] * 2
    assert cli_json("show")["id"] == OLD
    assert "--latest" in run_cli("show").stderr


@pytest.mark.parametrize(
    ("since", "ids"),
    [
        ("30m", []),
        ("0.5h45m", [OLD]),
        ("2020-03-01", [OLD, NEW]),
        ("2020-03-01 00:00:01 UTC", [OLD]),
        ("2020-03-01T00:30+01:00", [OLD, NEW]),
    ],
)
def test_since(folder, since, ids):
    assert [each["id"] for each in cli_json("list", "--since", since)] == ids


def test_list_says_when_each_last_struck(folder, now):
    then = f"{now - timedelta(hours=1):%Y-%m-%d %H:%M:%S} UTC"
    _, old, new = run_cli("list").stdout.splitlines()
    assert (old.endswith(then), new.endswith("2020-03-01 00:00:00 UTC")) == (True, True)
    assert run_cli("list", "--since", "1m").stdout.endswith(f"The last did at {then}.\n")


@pytest.mark.parametrize("since", ["10", "yesterday", "9" * 30 + "d", "0001-01-01T00:00+05:00"])
def test_a_bad_since(since):
    assert "such as 90s, 15m" in refusal("list", "--since", since)


@pytest.mark.parametrize("packing", ["", "gz", "bz2", "xz"])
def test_a_tar_is_to_be_unpacked(tmp_path, packing):
    with tarfile.open(path := tmp_path / f"incident.tar.{packing}", f"w:{packing}") as archive:
        archive.add(GOLDEN / "incident.json", "v1/incident.json")
    message = refusal("show", path)
    assert ("Unpack it" in message, "cut short" in message) == (True, False)


def test_so_is_one_from_a_pipe_which_begins_like_a_snapshots_length(tmp_path):
    (path := tmp_path / "incident.tgz").write_bytes(gzip.compress(b"anything", mtime=0))
    assert "Unpack it" in refusal("show", path)
