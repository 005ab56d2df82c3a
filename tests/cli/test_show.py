"""`list` and `show`."""

import shutil

import pytest

from tests.helpers import GOLDEN, cli_json, run_cli, run_python
from tests.reports.incidents import BUNDLE

SENTENCE = (
    "FA4 prefill attention produced NaN or Inf from finite operands in layer 1 at KV length 20."
)


@pytest.mark.parametrize("name", ["", "incident.json", "snapshot.safetensors", "timeline.h5"])
def test_show_leads_with_one_plain_sentence(name):
    result = run_cli("show", GOLDEN / name)
    assert (result.exit_code, result.stdout.splitlines()[0], result.stderr) == (0, SENTENCE, "")
    assert "\x1b" not in result.stdout


def test_a_snapshot_may_be_renamed(tmp_path):
    path = shutil.copy(GOLDEN / "snapshot.safetensors", tmp_path / "from the bug report.bin")
    assert cli_json("show", path)["summary"] == SENTENCE


def test_a_folder_is_listed_oldest_first_and_show_takes_the_earliest(make_incident):
    make_incident("a-later", time="2030-01-01T00:00:00+00:00", step=3)
    root = make_incident("b-earlier", time="2030-01-01T00:30:00+01:00", step=9).parent
    assert [each["id"] for each in cli_json("list", root)] == ["b-earlier", "a-later"]
    assert cli_json("show", root)["id"] == "b-earlier"
    assert "earliest origin of 2 incidents" in run_cli("show", root).stderr
    assert run_cli("list", root).stdout.splitlines()[1].split()[:3] == [
        "b-earlier",
        "computed",
        "1",
    ]


def test_path_defaults_to_the_servers_folder(make_incident, monkeypatch):
    assert cli_json("list") == []
    monkeypatch.setenv("NANPROBE_DIR", str(make_incident().parent))
    assert cli_json("show")["id"] == "incident"


def test_an_empty_folder_is_not_called_healthy(tmp_path):
    assert cli_json("list", tmp_path) == []
    assert (
        "no non-finite value was recorded at the watched sites" in run_cli("list", tmp_path).stdout
    )
    assert run_cli("show", tmp_path).exit_code == 2


def on_rank(rank, order, **origin):
    return lambda record: record["origin"].update(rank=rank, order=order, **origin)


def test_the_origin_is_found_by_execution_order_and_not_by_clock(make_incident):
    early, late = "2030-01-01T00:00:00+00:00", "2030-01-01T00:00:09+00:00"
    make_incident("victim", on_rank(0, 4, site="moe"), cause="bad_input", time=early)
    make_incident("next-stage", on_rank(4, 1, site="x", stage=1), cause="bad_input", time=early)
    make_incident("peer", on_rank(3, 3), time=late)
    root = make_incident("origin", on_rank(1, 3), time=late).parent
    shutil.copytree(root / "origin", root / "copied twice")
    [event] = cli_json("list", root)
    assert event["id"] == "origin"
    assert [each["id"] for each in event["peers"]] == ["peer"]
    assert [each["id"] for each in event["victims"]] == ["victim", "next-stage"]


def test_another_requests_fault_in_the_same_step_is_no_victim(make_incident):
    def other_request(record):
        on_rank(1, 9)(record)
        for request in record["batch"]["requests"]:
            request["affected"] = not request["affected"]

    make_incident("one")
    assert len(cli_json("list", make_incident("two", other_request).parent)) == 2


@pytest.mark.parametrize("command", ["list", "show", "replay"])
def test_users_text_stays_text(make_incident, command):
    nasty = "[bold]x[/b] :smile: \x1b[2J\n\u202e\ud800{what}"

    def edit(record):
        record["batch"]["requests"][0]["id"] = record["origin"]["backend"] = nasty

    output = run_cli(command, make_incident(edit=edit)).stdout
    assert r"[bold]x[/b] :smile: \x1b[2J\n\u202e\ud800{what}" in output
    assert "\x1b" not in output


def test_keys_from_a_later_release_are_ignored(make_incident):
    folder = make_incident(cause="cosmic_ray", severity={"level": 3})
    assert "first watched site to show" in cli_json("show", folder)["summary"]


@pytest.mark.parametrize("path", [GOLDEN / "snapshot.safetensors", BUNDLE], ids=["file", "bundle"])
def test_show_imports_nothing_heavy(path):
    heavy = ["torch", "h5py", "numpy", "jinja2"]
    done = run_python("from nanprobe.cli import main; main()", "show", path, without=heavy)
    assert "produced NaN or Inf from finite operands in layer 1" in done.stdout, done.stderr


def test_text_that_the_locale_cannot_encode_is_escaped(make_incident, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    folder = make_incident(edit=lambda record: record["origin"].update(backend="caf\u00e9"))
    done = run_python("from nanprobe.cli import main; main()", "show", folder)
    assert (done.returncode, r"caf\xe9" in done.stdout) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_record_as_windows_saves_it(tmp_path, encoding):
    text = (GOLDEN / "incident.json").read_text().replace("\n", "\r\n")
    (path := tmp_path / "incident (1).json").write_bytes(text.encode(encoding))
    assert cli_json("show", path)["summary"] == SENTENCE


def test_a_record_that_was_renamed_to_be_attached(tmp_path):
    path = shutil.copy(GOLDEN / "incident.json", tmp_path / "incident.json.txt")
    assert cli_json("show", path)["summary"] == SENTENCE


def test_heartbeats_and_hidden_folders_are_no_incidents(make_incident):
    make_incident(".workers/odd")
    make_incident(".half-removed")
    root = make_incident(".local/state/real").parents[2]
    assert [each["id"] for each in cli_json("list", root)] == [".local/state/real"]
