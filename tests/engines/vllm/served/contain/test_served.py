"""`vllm serve` as Kimi is served: FP8 cache, two ranks, graphs, async steps and prefix caching."""

import math
import random
import re
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rig import Fault, checkpoint
from tests.engines.vllm.support.contained import RETRY, decisive, like, prompt
from tests.engines.vllm.support.harness import SHORT
from tests.engines.vllm.support.sampling import BANNED
from tests.engines.vllm.support.serving import metrics, serve
from tests.helpers import blame, cli_json, run_cli, wait_until

BLOCK = 32
SYSTEM = prompt(BLOCK + 4)
# Two share a block, and one takes two steps. Only that one ever has 70 keys.
PROMPTS = [SHORT, [*SYSTEM, 9], [*SYSTEM, 11, 12], prompt(72, seed=1)]
TOKENS = 4
STOPPED = "The model computed NaN or Inf, so nanprobe stopped this request."


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contained")
    model = checkpoint("kimi", folder / "model", edit=decisive)
    options = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8", "mode": "full"}
    # So few blocks that vLLM has to preempt in the soak, and hands each block on soon.
    options |= {"block_size": BLOCK, "num_gpu_blocks_override": 12, "max_model_len": 128}
    options["enable_prompt_tokens_details"] = True
    with serve(model, folder, RETRY | {"VLLM_SERVER_DEV_MODE": "1"}, **options) as server:
        healthy = [like(each.tokens, each.logprobs) for each in stream_all(server)]
        yield SimpleNamespace(server=server, folder=folder / "incidents", healthy=healthy)


@pytest.fixture
def server(kimi):
    assert_clean(kimi.server)
    for incident in kimi.folder.glob("*-step*"):
        shutil.rmtree(incident)
    yield kimi.server
    kimi.server.plant()
    assert_clean(kimi.server)


def stream(server, tokens, **body):
    body = {"max_tokens": TOKENS, "logprobs": 0, "return_token_ids": True, **body}
    status, events = server.complete(tokens, stream=True, **body)
    assert status == 200
    choices = [choice for event in events for choice in event.get("choices", ())]
    return SimpleNamespace(
        tokens=[token for each in choices for token in each["token_ids"]],
        logprobs=[value for each in choices for value in each["logprobs"]["token_logprobs"]],
        error=events[-1].get("error"),
    )


def stream_all(server, prompts=PROMPTS):
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(lambda each: stream(server, each), prompts))


def answers(replies):
    return [(each.tokens, each.logprobs) for each in replies]


def assert_clean(server):
    """No block is held, and none has NaN on either rank. The prefix cache is empty afterwards."""

    def is_clean():
        _, reply = server.request("POST", "/collective_rpc", {"method": "rig_bad_blocks"})
        return reply["results"] == [[], []]

    wait_until(is_clean, seconds=10)
    _, reply = server.request("POST", "/reset_prefix_cache")
    assert reply == {"success": True}
    assert "The model runs on" not in server.log


def contained(folder):
    return [each for each in cli_json("list", folder) if each["contained"]]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("prefill", layer=1, rank=1, min_kv_len=30, times=1), "attention.prefill"),
        (Fault("decode", layer=1, rank=1, min_kv_len=38, times=1), "attention.decode"),
        (Fault("moe", layer=1, rank=0, min_kv_len=30, times=1), "moe"),
        (Fault("cache_write", layer=1, rank=0, min_kv_len=30, row=10, times=1), "kv_write"),
        (Fault("cache_write", layer=2, rank=1, min_kv_len=30, row=10, times=1), "kv_write"),
    ],
    ids=["prefill", "decode", "moe", "write", "write_on_the_rank_that_does_not_reply"],
)
def test_no_client_notices_a_passing_fault(kimi, server, fault, kind):
    server.plant(fault)
    replies = stream_all(server)
    assert (answers(replies), [each.error for each in replies]) == (kimi.healthy, [None] * 4)
    incident = wait_until(lambda: [x for x in contained(kimi.folder) if x["cause"] == "computed"])[
        0
    ]
    assert blame(incident) == (kind, fault.layer, "computed")
    assert (incident["origin"]["rank"], incident["snapshot"]["state"]) == (fault.rank, "complete")
    assert incident["contained"]["requests"]["retried"]
    assert answers(stream_all(server)) == kimi.healthy  # from the prefix cache


def test_a_bad_write_that_only_the_other_rank_saw_is_cleaned_when_it_is_read(kimi, server):
    server.plant(Fault("cache_write", layer=1, rank=1, row=10, times=1))
    assert stream(server, PROMPTS[1], max_tokens=1).error is None
    assert answers([stream(server, PROMPTS[2])]) == [kimi.healthy[2]]


def test_a_steady_fault_fails_only_the_request_that_meets_it(kimi, server):
    server.plant(Fault("decode", layer=1, min_kv_len=74), Fault("merge", layer=1, min_kv_len=74))
    *others, long = stream_all(server)
    assert (answers(others), [each.error for each in others]) == (kimi.healthy[:3], [None] * 3)
    assert (long.error["message"], long.error["code"]) == (STOPPED, 500)
    assert long.tokens == kimi.healthy[3][0][: len(long.tokens)]

    status, reply = server.complete(PROMPTS[3], n=2, temperature=0.1)
    assert (status, reply["error"]["message"]) == (500, STOPPED)
    _, reply = server.complete(PROMPTS[3], max_tokens=1)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 2 * BLOCK


def test_a_request_that_leaves_itself_no_token_is_told_so(server):
    status, reply = server.complete(SHORT, **BANNED)
    assert (status, "leave no token" in reply["error"]["message"]) == (400, True)


def test_a_grammar_goes_on_where_it_was(server):
    def choose():
        choice = {"choice": ["abcabc", "cbacba"]}
        return server.complete(SHORT, max_tokens=6, structured_outputs=choice)[1]["choices"][0]

    expected = choose()["text"]
    server.plant(Fault("decode", layer=1, min_kv_len=len(SHORT) + 3, times=1))
    before = server.log.count("contained a bad step")
    assert choose()["text"] == expected
    assert server.log.count("contained a bad step") == before + 1


def random_fault(rng):
    leaf = rng.choice(["prefill", "decode", "moe", "cache_write"])
    values = [math.nan] if leaf == "cache_write" else [math.nan, math.inf]  # FP8 has no Inf
    return Fault(
        leaf,
        layer=rng.choice([1, 2]),
        rank=rng.choice([0, 1]),
        value=rng.choice(values),
        row=rng.choice([0, -1]),
        times=rng.choice([1, 1, 3]),
    )


def test_a_soak_with_random_faults(kimi, server):
    """A client that hangs would time out, and the fixture looks for leaks and NaN."""
    count, rng, planting = 300, random.Random(0), threading.Lock()
    before = Counter(metrics(server))
    # Mostly short requests, which the rig serves fastest.
    kinds = rng.choices(range(len(PROMPTS)), weights=[8, 4, 4, 1], k=count)
    faults = {number: random_fault(rng) for number in range(0, count, 10)}

    def client(number):
        if number in faults:
            with planting:
                server.plant(faults[number])
        return stream(server, PROMPTS[kinds[number]])

    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(client, range(count)))
    for kind, reply in zip(kinds, replies, strict=True):
        if reply.error:
            assert reply.error["message"] == STOPPED
            assert reply.tokens == kimi.healthy[kind][0][: len(reply.tokens)]
        else:
            assert (reply.tokens, reply.logprobs) == kimi.healthy[kind]

    failed = sum(bool(each.error) for each in replies)
    assert failed < count / 3

    def gained(outcome):
        key = "nanprobe_contained_requests_total", outcome, "0"
        return metrics(server)[key] - before[key]

    wait_until(lambda: gained("failed") >= failed and gained("retried") >= 20)
    found = metrics(server)
    assert (found["nanprobe_containing", "1"], found["nanprobe_poisoned", "1"]) == (1, 0)
    assert found["nanprobe_contained_requests_total", "retried", "1"] == 0  # counted only once
    assert run_cli("status", kimi.folder, "--check").exit_code == 0
    assert re.search(r"vllm:kv_cache_usage_perc\S* 0.0\n", server.request("GET", "/metrics")[1])
