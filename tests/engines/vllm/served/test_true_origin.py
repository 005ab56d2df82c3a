"""From a spoilt reply to the fault behind it, on two ranks and with the default settings."""

import json
import random
import re
import shlex
import threading
import zipfile
from pathlib import Path

import pytest

from rig import Fault
from tests.engines.vllm.support import sampling
from tests.engines.vllm.support.harness import SHORT, traced_engine
from tests.helpers import blame, cli_json, run_cli

BLOCK = 64  # no smaller than the engine's KV blocks, and a multiple of them
STEP = 2 * BLOCK


@pytest.fixture(scope="module")
def traced(model, tmp_path_factory):
    options = {"tensor_parallel_size": 2, "max_num_batched_tokens": STEP}
    options["env"] = {"NANPROBE_SNAPSHOT_INTERVAL": "10"}
    with traced_engine(model("moe"), tmp_path_factory.mktemp("origins"), **options) as traced:
        yield traced


def prompt(seed, length):
    return random.Random(seed).choices(range(3, 500), k=length)


def serve(traced, prompts, *faults, max_tokens=2):
    """Unlike `run`, this keeps the earlier incidents and the cached prefixes."""
    traced.engine.plant(*faults)
    return traced.engine.generate(prompts, max_tokens=max_tokens)


def refill_rations(worker):
    """As after some quiet minutes."""
    arming = worker.nanprobe_tracer.background.arming
    arming._ration._paid_until = arming._reserve._paid_until = 0
    arming._streaks, arming._muted_until = {}, {}


def checked(traced, reply):
    body = {"id": reply.id, "choices": [{"text": reply.text, "finish_reason": "length"}]}
    (path := traced.folder.with_name("reply.json")).write_text(json.dumps(body))
    return cli_json("check", path, "--incidents", traced.folder)["incidents"]


def counts(traced):
    workers = traced.engine.on_workers(lambda w: vars(w.nanprobe_tracer.background.describe()))
    faults = sum(sum(each["incidents"].values()) for each in workers)
    return faults, sum(each["request_errors"] for each in workers)


def log_since(traced, start):
    return [line for line in traced.engine.log[start:].splitlines() if "Incident in" in line]


def test_a_clients_errors_hide_no_fault_and_page_nobody(traced):
    impossible = {"allowed_token_ids": [77], "stop_token_ids": [77], "min_tokens": 1}
    for _ in range(15):
        traced.engine.on_llm(sampling.generate_each, [(SHORT, impossible)])
    [client] = traced.incidents()
    assert (client["cause"], client["by_request"]) == ("empty_row", True)
    assert counts(traced) == (0, 15)
    assert not any("ERROR" in line for line in log_since(traced, 0))

    serve(traced, [SHORT], Fault("decode", layer=1, rank=0))
    traced.incidents()
    shown = cli_json("show", traced.folder)
    assert (blame(shown), shown["by_request"]) == (("attention.decode", 1, "computed"), False)
    assert shown["snapshot"]["state"] == "complete"


def test_one_fault_reads_as_one(traced):
    start, (before, _) = len(traced.engine.log), counts(traced)
    _, [incident] = traced.run([SHORT], Fault("prefill", layer=2, rank=1))
    assert ([each["rank"] for each in incident["victims"]], incident["origin"]["rank"]) == ([0], 1)
    assert counts(traced)[0] == before + 1
    lines = log_since(traced, start)
    [error], [warning] = ([x for x in lines if level in x] for level in ("ERROR", "WARNING"))
    assert "FA4 prefill attention produced NaN" in error
    assert "Rank 1 had it first." in warning
    assert error.endswith(incident["path"])
    assert warning.endswith(incident["path"])


def test_a_fault_of_both_ranks_counts_once(traced):
    before, _ = counts(traced)
    _, [incident] = traced.run([SHORT], Fault("prefill", layer=0))
    assert (len(incident["peers"]), counts(traced)[0]) == (1, before + 1)


def test_a_reader_leads_to_its_own_writer(traced, tmp_path):
    a, b = prompt("a", BLOCK), prompt("b", BLOCK)
    _, [prefill] = traced.run([a], Fault("prefill", layer=0, rank=1), max_tokens=1)
    [reads_a] = serve(traced, [a + SHORT])
    assert traced.engine.on_llm(lambda llm: llm.reset_prefix_cache())
    serve(traced, [b], Fault("moe", layer=1, rank=1), max_tokens=1)
    start = len(traced.engine.log)
    [reads_b] = serve(traced, [b + SHORT])

    _, first_reader, moe, reader = traced.incidents()
    assert (blame(moe), moe["origin"]["rank"]) == (("moe", 1, "computed"), 1)
    assert (first_reader["cause"], reader["cause"]) == ("cache", "cache")
    for rank in (reader, *reader["peers"]):  # rank 0's own incident of that step is a victim's
        links = json.loads(Path(rank["path"], "incident.json").read_text())["links"]
        assert links == [{"relation": "written_by", "incident": moe["id"]}]
    assert [each["id"] for each in checked(traced, reads_a)] == [prefill["id"]]
    [found] = checked(traced, reads_b)
    assert (found["id"], found["requests"][0]["reader"]) == (moe["id"], reader["id"])
    assert all(line.endswith(moe["path"]) for line in log_since(traced, start))
    assert f"Next: nanprobe show {moe['path']}" in run_cli("show", reader["path"]).stdout

    bundle = tmp_path / "bundle.zip"
    assert cli_json("report", reader["path"], "--no-replay", "-o", bundle)["id"] == moe["id"]
    assert [each["id"] for each in cli_json("show", bundle)["readers"]] == [reader["id"]]
    with zipfile.ZipFile(bundle) as archive:
        assert archive.read("report.md").decode().startswith("# NaN or Inf in the MoE")
    groups = cli_json("triage", traced.folder)["groups"]
    found = {(each["origin"]["kind"], each["hits"], each["reads"]) for each in groups}
    assert found == {("attention.prefill", 1, 1), ("moe", 1, 1)}


def test_a_victims_reader_finds_the_writer_without_a_snapshot(traced):
    """Rank 0 first sees the NaN in the very layer in which it later reads it back."""

    def hold_up(worker):  # as a slow disk would, so that the first hit keeps the arena
        worker.may_write = threading.Event()
        if worker.rank == 0:
            worker.nanprobe_tracer.background.writer.do(lambda: worker.may_write.wait(60))

    def let_go(worker):
        worker.may_write.set()

    traced.clear()
    traced.engine.on_workers(refill_rations)
    traced.engine.on_workers(hold_up)
    a = prompt("f", BLOCK)
    serve(traced, [a], Fault("moe", layer=1, rank=1), max_tokens=1)
    serve(traced, [a + SHORT])
    traced.engine.on_workers(lambda worker: worker.rank and worker.nanprobe_tracer.flush(60))
    traced.engine.on_workers(let_go)

    moe, reader = traced.incidents()
    [path] = traced.folder.glob(f"*-step{reader['step']}-rank0-*/incident.json")
    record = json.loads(path.read_text())
    assert (record["cause"], record["snapshot"]["state"]) == ("cache", "none")
    assert record["links"] == [{"relation": "written_by", "incident": moe["id"]}]


def test_two_writers_that_spoil_the_same_layer_have_a_reader_each(traced):
    """Their readers fail at one site with one cause, and here also in one step."""
    a, b = prompt("c", BLOCK), prompt("d", BLOCK)
    traced.run([a], Fault("prefill", layer=1, rank=0), max_tokens=1)
    serve(traced, [b], Fault("moe", layer=1, rank=0), max_tokens=1)
    replies = serve(traced, [a + SHORT, b + SHORT])
    listed = traced.incidents()
    kinds = {each["id"]: each["origin"]["kind"] for each in listed}
    origins = [[kinds[each["id"]] for each in checked(traced, reply)] for reply in replies]
    assert origins == [["attention.prefill"], ["moe"]]
    assert len({each["origin"]["site"] for each in listed if each["cause"] == "cache"}) == 1


def test_every_command_that_is_suggested_works(traced, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = len(traced.engine.log)
    traced.clear()
    traced.engine.on_workers(refill_rations)
    a = prompt("e", BLOCK)
    serve(traced, [a], Fault("moe", layer=1, rank=0), max_tokens=1)
    [reply] = serve(traced, [a + SHORT])
    traced.incidents()
    checked(traced, reply)
    printed = run_cli("check", traced.folder.with_name("reply.json"), "--incidents", traced.folder)
    pending, done = [traced.engine.log[start:], printed.stdout], set()
    while pending:
        for command in set(re.findall(r"(?m): nanprobe (\w+ /.*)$", pending.pop())) - done:
            done.add(command)
            result = run_cli(*shlex.split(command))
            assert result.exit_code == 0, (command, result.output)
            pending.append(result.stdout)
            (tmp_path / "report.md").unlink(missing_ok=True)
    assert {command.split()[0] for command in done} == {"show", "replay", "report"}


def test_every_spoilt_reply_of_a_long_run_leads_to_its_origin(traced, tmp_path):
    traced.clear()
    traced.engine.on_workers(refill_rations)
    before, _ = counts(traced)
    draw, expected, healthy = random.Random(0), [], []
    spoilt_prefixes = []
    for number in range(36):
        leaf = draw.choice(["prefill", "decode", "moe", "moe"])
        layer, rank = draw.choice([1, 2] if leaf == "moe" else [0, 1, 2]), draw.randrange(2)
        origin = ("moe" if leaf == "moe" else f"attention.{leaf}", layer, rank)
        # The longest request is the one that is hit: by its length, or as the batch's last row.
        target = prompt(number, draw.choice([BLOCK, 30]))
        others = [prompt(f"{number}.{n}", draw.randint(2, 9)) for n in range(draw.randrange(3))]
        in_decode = leaf == "decode" or (leaf == "moe" and draw.random() < 0.5)
        length = len(target) + in_decode
        fault = Fault(leaf, layer=layer, rank=rank, times=1, min_kv_len=length)
        *bystanders, hit = serve(traced, [*others, target], fault)
        assert "!" in hit.text
        expected.append((hit, origin))
        healthy += bystanders
        if len(target) == BLOCK and layer < 2 and not in_decode:
            spoilt_prefixes.append((target, origin))
        if spoilt_prefixes and draw.random() < 0.5:
            prefix, writer = draw.choice(spoilt_prefixes)
            [reader] = serve(traced, [prefix + prompt(-number, 3)])
            assert "!" in reader.text
            expected.append((reader, writer))
        if number == 20:
            assert traced.engine.on_llm(lambda llm: llm.reset_prefix_cache())
            spoilt_prefixes.clear()

    listed = traced.incidents()
    origins = {each["id"]: each["origin"] for each in listed}
    assert "bad_input" not in {each["cause"] for each in listed}  # no victim passes for a fault
    assert counts(traced)[0] - before == len(listed)

    widest = max(listed, key=lambda each: len(each["victims"]))  # some joined it at later steps
    cli_json("report", widest["path"], "--no-replay", "-o", tmp_path / "bundle.zip")
    assert cli_json("show", tmp_path / "bundle.zip")["id"] == widest["id"]

    def found(reply):
        named = (origins[each["id"]] for each in checked(traced, reply))
        return [(each["kind"], each["layer"], each["rank"]) for each in named]

    assert len(expected) > 40
    assert [found(reply) for reply, _ in expected] == [[origin] for _, origin in expected]
    assert [found(reply) for reply in healthy] == [[]] * len(healthy)
