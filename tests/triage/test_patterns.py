import itertools
import math
import random
from dataclasses import replace

import pytest

from nanprobe.triage.statistics import chance, chance_among
from tests.triage.fleets import EPOCH, HOUR, MOE, TRAFFIC, Process, groups_of, random_fleet, server
from tests.triage.pattern_rates import finds_planted


def found(processes, **options):
    [group] = groups_of(processes, **options)
    return {pattern.dimension: pattern for pattern in group.patterns}


def states(processes, **options):
    [group] = groups_of(processes, **options)
    return {search.dimension: search.state for search in group.searches}


def long_prompts(count):
    process = Process("a")
    for n in range(count):
        process.hit(HOUR * (n + 1), kv_len=8200 + 700 * n, batch_size=8)
    return [process]


def restarts(count, ranks=1, **options):
    return [
        server(f"s{n}", ranks, started=EPOCH + n * 99 * HOUR, **{"host": f"host{n}", **options})
        for n in range(count)
    ]


def flat(servers):
    return list(itertools.chain(*servers))


def test_nine_of_nine_from_one_workers_repeats():
    [pattern] = found(long_prompts(9)).values()
    assert pattern.sentence == "9 of 9 had KV length ≥ 8192, against 3% of healthy prefills."
    assert (pattern.value, pattern.baseline) == (">=8192", pytest.approx(0.03))


def test_too_few_hits_are_not_judged():
    assert found(long_prompts(4)) == {}
    assert states(long_prompts(4))["kv_len"] == "too_few"


def test_without_healthy_counts_there_is_no_baseline():
    processes = flat(restarts(9, traffic={}))
    for process in processes:
        process.hit(HOUR, kv_len=9000)
    assert found(processes, heartbeats=False).keys() <= {"uptime"}
    assert states(processes, heartbeats=False).items() >= {
        ("kv_len", "no_baseline"),
        ("gpu", "no_baseline"),
    }


def test_long_prompts_are_no_pattern_on_a_worker_that_gets_only_those():
    [process] = long_prompts(0)
    process.traffic = {("prefill", 8192, 8): 1000}
    for n in range(20):
        process.hit(HOUR * (n + 1), kv_len=8200 + n, batch_size=8)
    assert found([process, *flat(restarts(9))]) == {}


def test_one_prompt_sent_again_is_called_that():
    process = Process("a")
    for n in range(9):
        process.hit(HOUR + n, kv_len=8300)
    assert "one prompt sent again" in found([process])["kv_len"].sentence


def test_one_request_hit_at_every_step_is_one_case():
    process = Process("a", traffic=TRAFFIC | {("decode", 8192, 8): 10})
    for n in range(30):
        process.hit(HOUR + n, "decode", 9000 + n, request="same")
    assert states([process])["kv_len"] == "too_few"


@pytest.mark.parametrize(("seconds_apart", "expected"), [(HOUR, {"batch_size"}), (1, set())])
def test_large_batches_count_once_a_burst(seconds_apart, expected):
    process = Process("a", traffic=TRAFFIC | {("decode", 256, 64): 100})
    for n in range(12):
        process.hit(HOUR + n * seconds_apart, "decode", 300 + n * 99, 70, MOE)
    assert found([process]).keys() == expected


def test_prefills_at_a_site_that_sees_both_phases():
    process = Process("a")
    for n in range(12):
        process.hit(HOUR * (n + 1), "prefill", [300, 1100][n % 2] + n, [4, 8][n % 2], MOE)
    [pattern] = found([process]).values()
    assert pattern.sentence == "12 of 12 were prefills, against 10% of healthy traffic."


def test_a_worker_on_which_everything_fails_does_not_blame_prefill():
    process = Process("a")
    for n in range(12):
        process.hit(HOUR * (n + 1), "prefill", [300, 1100][n % 2] + n, 4, MOE)
    [(key, record)] = process.records.items()
    process.records[key] = replace(record, exposure=process.heartbeat.exposure)
    [group] = groups_of([process])
    assert (group.patterns, group.spoilt_workers) == ([], 1)


def test_one_gpu_and_not_its_victims():
    draw, servers = random.Random(1), restarts(7, 8, host="host0")
    later = replace(MOE, site="model.layers.6.attn", order=10)
    for workers in servers:
        age = draw.expovariate(1 / (9 * HOUR))
        shape = workers[5].random_hit(draw, age)
        for victim in workers[:5] + workers[6:]:
            victim.hit(age, *shape, later, cause="bad_input")
    patterns = found(flat(servers))
    assert {name: each.value for name, each in patterns.items()} == {
        "gpu": "host0-gpu5",
        "rank": "5",
    }
    assert "7 of 7" in patterns["gpu"].sentence
    assert patterns["gpu"].baseline == pytest.approx(1 / 8)


def test_ranks_that_fail_together_do_not_blame_the_first():
    servers = restarts(12, 8, host="host0")
    for n, workers in enumerate(servers):
        for process, repeat in itertools.product(workers, range(2)):
            process.hit(HOUR * (n + 1 + repeat))
    [group] = groups_of(flat(servers))
    assert group.count == 24
    assert {"gpu", "rank"}.isdisjoint(pattern.dimension for pattern in group.patterns)


def test_one_host():
    draw, bad = random.Random(2), restarts(10, 4, host="bad")
    for workers in bad:
        draw.choice(workers).random_hit(draw, draw.uniform(1, 40) * HOUR)
    good = [server(f"g{n}", 4, host=f"good{n % 5}") for n in range(40)]
    assert found(flat(bad + good))["host"].value == "bad"


def test_many_repeats_in_one_process_do_not_blame_its_gpu():
    draw, workers = random.Random(3), server("s", 8)
    for n in range(30):
        workers[2].random_hit(draw, HOUR * (n + 1))
    assert found(workers) == {}


@pytest.mark.parametrize("together", [False, True])
def test_only_after_forty_hours(together):
    draw, processes = random.Random(4), flat(restarts(12))
    for n, process in enumerate(processes):
        process.started = EPOCH if together else process.started
        process.random_hit(draw, (40.5 + n / 2) * HOUR)
    [pattern] = found(processes).values()
    assert pattern.sentence.startswith("12 of 12 starts that failed did so only after 40 hours,")
    assert ("started together" in pattern.sentence) == together
    assert "in steps" not in pattern.sentence


def test_workers_that_idled_until_then_cast_doubt_on_uptime():
    processes = flat(restarts(12))
    for n, process in enumerate(processes):
        process.hit((40.5 + n / 2) * HOUR)
        process.records = {key: replace(r, step=2**n) for key, r in process.records.items()}
    assert "Counted in steps" in found(processes)["uptime"].sentence


def test_soon_after_the_start_or_never():
    processes = flat(restarts(12))
    for n, process in enumerate(processes[:6]):
        process.hit(5 + n)
    assert found(processes)["uptime"].value == "<60"


def test_the_first_of_eight_ranks_to_fail_is_not_early():
    draw, processes = random.Random(5), flat(restarts(40, 8))
    for process in processes:
        process.random_hit(draw, draw.expovariate(1 / HOUR))
    assert found(processes) == {}


def test_groups_part_by_cause_and_site_but_not_by_layer():
    process = Process("a")
    process.hit(1, origin=MOE)
    process.hit(2, origin=replace(MOE, site="model.layers.17.mlp", layer=17))
    process.hit(3, origin=MOE, cause="bad_weight")
    process.hit(4)
    process.hit(5, origin=MOE, cause="manual")
    assert [(g.site, g.record.cause, g.count) for g in groups_of([process])] == [
        ("model.layers.*.mlp", "computed", 2),
        ("model.layers.*.mlp", "bad_weight", 1),
        ("model.layers.*.attn.prefill", "computed", 1),
    ]


@pytest.mark.slow
def test_random_fleets_show_no_pattern():
    fleets = [groups_of(random_fleet(random.Random(seed))) for seed in range(100)]
    searches = [search for groups in fleets for group in groups for search in group.searches]
    assert len({each.dimension for each in searches if each.state == "tested"}) == 7
    assert sum(any(group.patterns for group in groups) for groups in fleets) <= 1


@pytest.mark.slow
def test_a_pattern_planted_in_random_fleets_is_found():
    assert all(finds_planted(seed, 12) for seed in range(30))


def test_the_tails_are_exact():
    binomial = sum(math.comb(20, k) * 0.1**k * 0.9 ** (20 - k) for k in range(9, 21))
    assert chance(9, 20, 0.1) == pytest.approx(binomial)
    ways = sum(math.comb(8, k) * math.comb(32, 10 - k) for k in range(6, 9))
    assert chance_among(6, 10, 8, 40) == pytest.approx(ways / math.comb(40, 10))


def test_a_slight_excess_is_no_pattern_however_many_hits_there_are():
    assert chance(55_000, 100_000, 0.5) == 1
