"""Planted secrets reach no output."""

import math
import socket
import zipfile
from dataclasses import asdict, replace

import pytest
import torch

from nanprobe.incident.record import Repeat, Repeats, SnapshotStatus, Unwatched
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.incident.store import find_incidents
from nanprobe.operations.sampler.reference import Parameters
from nanprobe.reports.redaction import Redactor
from tests.helpers import GOLDEN, cli_json
from tests.reports import incidents
from tests.reports.incidents import RECORD, batch_of, members, report

# Each as it might come, and the part of it that must not get out.
PLANTED = {
    "sk-proj-Zx81kkQw3rTy77uIopAs": "Zx81kkQw3rTy",
    "hf_abcdefghijklmnopqrstuvwxyzABCDEFGH": "abcdefghijklmnop",
    "Bearer s3cr3tvalue99": "s3cr3tvalue99",
    "api_key=lettuce42": "lettuce42",
    "opensesame": "opensesame",
    "bigbox7": "bigbox7",
    "gpu-17.prod.acme.internal": "acme",
    "http://registry-two:5000/v2": "registry-two",
    "10.20.30.40:8000": "10.20.30",
    "fd00:1234::beef": "fd00:1234",
    "carol@wonder.org": "carol",
    "/home/alice/models/x": "alice",
    "C:\\Users\\Bob Marley\\x": "Marley",
    "/srv/people/dave": "dave",
    "[48213, 90417, 77123]": "90417",
    "token id 151643": "151643",
    "prompt: my diagnosis": "my diagnosis",
}
EXCEPTION = "the merger closes friday"


@pytest.fixture
def _secret_machine(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "opensesame")
    monkeypatch.setenv("HOME", "/srv/people/dave")
    monkeypatch.setattr(socket, "gethostname", lambda: "bigbox7.lan")


@pytest.mark.usefixtures("_secret_machine")
def test_planted_secrets_reach_no_part_of_a_bundle(tmp_path):
    texts = list(PLANTED)
    batch = batch_of(*(f"cmpl-{text}" for text in texts if text[0] != "/"))
    reason = f"this vLLM does not have the seam that nanprobe expects ({EXCEPTION})"
    record = replace(
        RECORD,
        batch=replace(batch, context_chunks=[{each.id: 1 for each in batch.requests}]),
        evidence=[f"It saw {text}" for text in texts],
        snapshot=SnapshotStatus("partial", texts),
        repeats=Repeats(1, 0, [Repeat(9, RECORD.time, batch.requests)]),
        unwatched=[Unwatched("moe", reason), *(Unwatched("x", text) for text in texts)],
        environment={"model": texts[0], "more": texts, "hostname": "plainname", "ids": [90417]},
    )
    snapshot = read_snapshot(GOLDEN / "snapshot.safetensors")
    snapshot = replace(
        snapshot, scalars=snapshot.scalars | dict(zip("abcdefg", texts, strict=False))
    )
    timeline = incidents.timeline(detail=f"from /home/alice/w: ValueError: {EXCEPTION}")
    folder = incidents.write(tmp_path / "erin" / "incident", record, snapshot, timeline)
    secrets = [*PLANTED.values(), EXCEPTION, "plainname", "erin/"]
    before = b"".join(each.read_bytes() for each in folder.iterdir()) + bytes(folder)
    assert all(secret.encode() in before for secret in secrets)

    bundle = report(folder, tmp_path / "out.zip", "--tensors")
    contents = members(bundle)
    assert len(contents) == 7
    for name, data in (*contents.items(), ("the zip", bundle.read_bytes())):
        assert [each for each in secrets if each.encode() in data] == [], name
    shown = cli_json("show", bundle)["batch"]
    assert len(shown["context_chunks"][0]) == len(shown["requests"]) == len(batch.requests)
    with zipfile.ZipFile(bundle) as file:
        assert {(each.date_time[0], each.extra, each.comment) for each in file.infolist()} == {
            (1980, b"", b"")
        }


def test_what_a_maintainer_needs_is_left_alone(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "prefill")
    monkeypatch.setenv("MAX_NUM_BATCHED_TOKENS", "bfloat16")
    reason = "this vLLM lacks what nanprobe expects ('Runner' object has no attribute 'sampler')"
    record = replace(
        RECORD,
        last_clean_site="blocks.ff.net",
        evidence=[
            "The logits are float32, with shape [3, 512] and strides [512, 1].",
            "It arose between blocks.ff.net, the last clean site, and top-k/top-p on cuda:0.",
            "The row's parameters: min_tokens 3, 1 allowed token. _C::merge gave token 0.",
        ],
        unwatched=[Unwatched("sampler", reason)],
        environment=RECORD.environment | {"versions": {"cudnn": "9.10.2.21"}},
    )
    assert Redactor([record]).record(record) == record


@pytest.mark.usefixtures("_secret_machine")
def test_redacting_twice_changes_nothing():
    once = Redactor([]).value(list(PLANTED))
    assert Redactor([]).value(once) == once


def test_a_samplers_token_ids_are_shuffled_and_it_still_replays(tmp_path):
    allowed, width = [48213, 90417], 100_000
    given = Parameters(allowed_token_ids=allowed, bad_words=[[each] for each in allowed])
    by_slot = {"0": asdict(given), "1": asdict(Parameters(allowed_token_ids=allowed))}
    raw = torch.arange(2.0 * width).view(2, width)
    output = torch.full((2, width + 8), -math.inf)[:, :width]
    output[1, allowed] = raw[1, allowed]
    indices = {"slots": [0, 1], "positions": [3, 3], "sampled": [[0], [90417]], "new": allowed}
    tensors = {name: Saved(torch.tensor(each), "index") for name, each in indices.items()}
    tensors |= {"input": Saved(raw, "input"), "output": Saved(output, "output", masked=True)}
    scalars = {"filtered": False, "custom_processors": 0, "parameters": by_slot, "ids": allowed}
    record = replace(RECORD, cause="empty_row")
    folder = incidents.write(tmp_path / "in", record, Snapshot("sampler", tensors, scalars, 2, [0]))

    bundle = report(folder, tmp_path / "out.zip", "--tensors", "--no-replay")
    shuffled = read_snapshot(find_incidents(bundle).incidents[0].snapshot_path)
    logits = shuffled.tensors["output"].tensor
    ids = shuffled.scalars["parameters"]["1"]["allowed_token_ids"]
    assert all(new != old for new, old in zip(ids, allowed, strict=True))
    assert logits[1, ids].tolist() == raw[1, allowed].tolist()
    assert (logits.stride(), int(logits.isfinite().sum())) == ((width + 8, 1), 2)
    assert shuffled.tensors["sampled"].tensor[1].item() == ids[1]
    assert (shuffled.omitted, "ids" in shuffled.scalars) == (["new"], False)
    for path in (folder, bundle):
        assert cli_json("replay", path)["reference_details"]["first_bad_stage"] == "bad_words"
    for name, data in members(bundle).items():
        assert name.endswith("safetensors") or b"48213" not in data


def test_only_ids_that_the_engine_made_up_are_kept(tmp_path):
    kept = [
        "chatcmpl-827b7b66b27097cd-99b2333c",
        "1_cmpl-827b7b66b27097cd-0-99b2333c",
        "14-b1231028",
    ]
    private = [
        "cmpl-___prefill_addr_gpu-node-7:21001___decode_addr_d0.llm.svc.cluster.local:22001_ab12",
        "chatcmpl-acme-merger-99b2333c",
        "prefill",
    ]
    batch = batch_of(*kept, *private)
    record = replace(
        RECORD,
        batch=replace(batch, context_chunks=[{private[1]: 4}]),
        repeats=Repeats(1, 0, [Repeat(9, RECORD.time, batch.requests[3:4])]),
    )
    aliases = [f"<request {number}>" for number in (1, 2, 3)]
    path = incidents.write(tmp_path / "incident", record)
    for bundle in (tmp_path / "first.zip", tmp_path / "again.zip"):
        cli_json("report", path, "-o", path := bundle)
        shown = cli_json("show", bundle)
        assert [each["id"] for each in shown["batch"]["requests"]] == kept + aliases
        assert shown["batch"]["context_chunks"] == [{aliases[1]: 4}]
        assert shown["repeats"]["recent"][0]["requests"][0]["id"] == aliases[0]
        assert not any(b"gpu-node" in data or b"acme" in data for data in members(bundle).values())
