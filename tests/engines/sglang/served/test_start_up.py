"""Servers that nanprobe can watch only in part, or not at all."""

from nanprobe.incident.workers import read_workers
from rig import Fault, add_draft, checkpoint
from rig.sglang import Server
from tests.engines.sglang.served.harness import (
    DECODE_GRAPHS,
    LONG,
    NO_PREFILL_GRAPHS,
    PROMPTS,
    assert_replays,
    bad_request,
    id_of,
    traced_server,
)
from tests.helpers import blame, cli_json, wait_until


def test_a_wrong_setting_is_loud_and_blind_and_the_server_serves(model, tmp_path):
    env = {"NANPROBE": "1", "NANPROBE_DIR": str(tmp_path / "out"), "NANPROBE_ARENA_SIZE": "lots"}
    with Server(model("dense"), tmp_path, [*DECODE_GRAPHS, *NO_PREFILL_GRAPHS], env=env) as server:
        assert "!" not in server.generate([LONG])[0]["text"]
        assert (
            "blind, and nothing is watched: The setting arena_size cannot be 'lots'" in server.log
        )
        assert [each["state"] for each in cli_json("status", tmp_path / "out")["workers"]] == [
            "blind"
        ]
        wait_until(lambda: 'state="blind"} 1.0' in server.request("GET", "/metrics")[1])


def test_with_a_draft_the_target_is_watched_as_it_verifies(tmp_path):
    flags = ["--speculative-algorithm", "NEXTN", "--speculative-num-steps", "2"]
    flags += ["--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "3"]
    model = add_draft(checkpoint("moe", tmp_path / "model"))
    with traced_server(model, tmp_path, [*flags, *DECODE_GRAPHS, *NO_PREFILL_GRAPHS]) as traced:
        assert traced.run(PROMPTS, Fault("prefill", rows="padding"))[1] == []
        fault = Fault("prefill", layer=1, min_kv_len=23)
        replies, [incident] = traced.run(PROMPTS, fault)
        assert blame(incident) == ("attention.prefill", 1, "computed")
        assert bad_request(incident) == (id_of(replies[1]), "decode", 23)
        assert incident["batch"]["graph_mode"] == "full"
        assert [each["site"] for each in incident["unwatched"]] == [
            "the draft model and the sampler"
        ]
        assert_replays(traced, incident, fault)
    assert [each.state for each in read_workers(traced.folder)[0]] == ["stopped"]
