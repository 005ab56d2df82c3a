"""`nanprobe minimize`."""

import pytest
import torch

import nanprobe
from rig import Fault
from tests.helpers import cli_json, run_cli
from tests.replay import cases, offline
from tests.replay.cases import PREFILL, in_decode, in_flash_attn

slow = pytest.mark.slow


@pytest.fixture
def output(tmp_path):
    return tmp_path / "small.safetensors"


def minimize(path, output, *options, **how):
    return offline.command_json("minimize", path, "-o", output, *options, **how)


def failing_if(condition):
    lengths = "q, k = (given[n].diff().tolist() for n in ('cu_seqlens_q', 'cu_seqlens_k'))"
    return in_flash_attn(f"{lengths}\n    if {condition}: result[-1] = torch.nan")


@slow
def test_both_lengths_have_a_boundary_and_the_file_opens_everywhere(output, tmp_path):
    prelude = failing_if("q[-1] >= 5 and k[-1] >= 13")
    small = minimize(PREFILL, output, prelude=prelude)
    assert (small["requests"], small["kv_len"], small["query_len"]) == (1, 13, 5)
    assert small["boundaries"] == {
        "kv_len": {"length": 12, "verdict": "passes"},
        "query_len": {"length": 4, "verdict": "passes"},
    }
    assert small["original"] == {"requests": 2, "kv_len": 20, "query_len": 20, "padding_rows": 0}
    assert nanprobe.open_incident(output).tensors["v"].stride() == (1024, 256, 1)
    assert "at KV length 13." in cli_json("show", output)["summary"]
    assert cli_json("triage", output)["groups"] == []  # no request had those lengths
    result = offline.replay(output, prelude=prelude)
    assert result["native"] == "reproduced"
    assert result["reference_details"]["agreement"]["rows_beyond"] == []
    assert minimize(output, tmp_path / "again", prelude=prelude)["kv_len"] == 13


@slow
def test_a_fault_that_comes_back_at_shorter_lengths_is_followed_down(output):
    small = minimize(PREFILL, output, prelude=failing_if("k[-1] in (7, 8, 19, 20)"))
    assert (small["kv_len"], small["boundaries"]["kv_len"]["verdict"]) == (7, "passes")


@slow
def test_a_length_that_the_kernel_refuses_is_not_called_a_pass(output):
    prelude = in_flash_attn("assert len(given['k']) >= 6; result[-1] = torch.nan")
    small = minimize(PREFILL, output, prelude=prelude)
    assert small["boundaries"]["kv_len"] == {"length": 5, "verdict": "cannot_run"}


@slow
def test_only_the_requests_that_matter_stay(output, tmp_path):
    path = cases.paged(tmp_path, "FLASHINFER_MLA", [(1, n) for n in range(10, 19)], padding=3)
    last_live = "int(given['seq_lens'].count_nonzero()) - 1"
    prelude = in_decode(
        f"if 13 in given['seq_lens'][: {last_live}]: result[{last_live}] = torch.nan"
    )
    small = minimize(path, output, prelude=prelude)
    assert (small["requests"], small["padding_rows"]) == (2, 0)
    kept = [
        (each["id"], each["affected"]) for each in cli_json("show", output)["batch"]["requests"]
    ]
    assert kept == [("user-3", False), ("user-8", True)]


@slow
def test_a_stale_tail_needs_only_the_last_page_and_its_own_data(output, tmp_path):
    path = cases.paged(tmp_path, "TRITON_MLA", [(1, 200)])
    snapshot = cases.read_snapshot(path)
    snapshot.tensors["kv_cache"].tensor[-1, 200 % cases.PAGE :] = torch.nan
    path = cases.save(tmp_path, snapshot, cases.embedded_record(path))
    faults = [Fault("decode", defect="reads_tail")]
    refused = offline.command("minimize", path, "-o", output, "--random", faults=faults)
    assert (refused.returncode, output.exists()) == (2, False)
    assert "Random operands pass" in refused.stderr

    small = minimize(path, output, faults=faults)
    assert (small["kv_len"], small["random_operands_fail"]) == (1, False)
    assert nanprobe.open_incident(output).tensors["block_ids"].tolist() == [0, 7]


@slow
def test_a_random_case_holds_nothing_of_the_requests(output):
    fault = Fault("prefill", min_kv_len=12)
    small = minimize(PREFILL, output, "--random", faults=[fault])
    assert (small["random_operands_fail"], small["holds_user_data"]) == (True, False)
    assert offline.replay(output, fault)["native"] == "reproduced"

    original, written = nanprobe.open_incident(PREFILL), output.read_bytes()
    secrets = [each["id"] for each in original.record["batch"]["requests"]]
    secrets += [original.record["environment"][name] for name in ("host_id", "model")]
    assert not [each for each in secrets if each.encode() in written]
    rows = original.tensors["v"].as_strided((22, 8), (1024, 1), 128)  # from the gaps
    for vectors in (
        rows,
        *(original.tensors[name][:, 1, :8] for name in ("q", "k", "v", "output")),
    ):
        needles = (each.contiguous().view(torch.uint8).numpy().tobytes() for each in vectors)
        assert not any(needle in written for needle in needles)


def test_without_a_kernel_a_failing_reference_is_minimised(output, tmp_path):
    def spoil(snapshot):
        snapshot.tensors["k"].tensor[11] = torch.nan

    small = cli_json("minimize", cases.edited_prefill(tmp_path, spoil), "-o", output)
    assert (small["requests"], small["kv_len"], small["query_len"]) == (1, 1, 1)
    assert (small["output"], small["random_operands_fail"]) == (str(output), False)
    assert cli_json("replay", output)["reference"] == "non_finite"
    again = run_cli("minimize", output, "-o", tmp_path / "again")
    assert "still fails on one request at KV length 1" in again.stdout


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("new.safetensors", [], "There is no failure to preserve"),
        ("taken", [], "pass --force"),
        ("case.safetensors", ["--force"], "is the snapshot to be minimised"),
        ("small.json", [], "would not open as a snapshot"),
    ],
)
def test_a_refusal_says_why_and_changes_no_file(tmp_path, name, options, words):
    path = cases.edited_prefill(tmp_path, lambda snapshot: None)
    (tmp_path / "taken").write_text("mine")
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    result = run_cli("minimize", path, "-o", tmp_path / name, *options)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before
