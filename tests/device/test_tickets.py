"""A healthy call is copied when it is asked for, and a hit always outranks that."""

import torch

from nanprobe.device import layout
from nanprobe.device.layout import ONE_REQUEST_WANTED, WANTED
from nanprobe.device.ledger import site_words
from tests.device.harness import same_bits, with_nan


def redeemed(bench):
    return int(bench.page[layout.REDEEMED]) - 1


def test_the_first_wanted_site_spends_the_ticket_once(new_bench):
    outputs = torch.randn(4, 6, 3000)  # enough for several programs
    bench = new_bench().flag(0, WANTED, WANTED).begin(6, ticket=1)
    for site in range(3):
        bench.probe(site, output=outputs[site], input=outputs[3])
    assert (redeemed(bench), bench.hits()) == (1, [])

    bench.begin(6, step=2, ticket=1).probe(1, output=outputs[0])  # a step that was in flight
    assert redeemed(bench) == -1
    capture = bench.borrowed()
    assert (capture.site, capture.step, capture.omissions) == (1, 1, [])
    assert same_bits(capture.tensors["output"].tensor, outputs[1])
    assert same_bits(capture.tensors["input"].tensor, outputs[3])
    assert redeemed(bench.begin(6, step=3, ticket=2).probe(2, output=outputs[0])) == 2


def test_nothing_is_copied_without_a_ticket_or_live_rows(new_bench):
    bench, output = new_bench().flag(WANTED, WANTED, WANTED), torch.randn(6, 8)
    assert redeemed(bench.begin(6).probe(output=output)) == -1
    assert redeemed(bench.begin(0, ticket=1).probe(output=output)) == -1
    assert redeemed(bench.begin(6, ticket=1).probe(0).probe(1, hazard=output)) == -1
    assert redeemed(bench.probe(2, output=output)) == 2


def test_a_later_hit_takes_the_arena_from_a_ticket(new_bench):
    bad = with_nan(torch.randn(6, 8), 2, 2)
    bench = new_bench().flag(WANTED, 0, 0).begin(6, ticket=1)
    bench.probe(0, output=torch.randn(6, 8)).probe(1, output=bad)
    assert (redeemed(bench), bench.took_arena(), bench.borrowed()) == (0, True, None)
    assert same_bits(bench.capture().tensors["output"].tensor, bad)


def test_a_ticket_waits_while_the_arena_holds_a_hit(new_bench):
    good, bad = torch.randn(6, 3000), with_nan(torch.randn(6, 3000), 5, 2999)
    bench = new_bench().flag(WANTED, 0, 0).begin(6, ticket=1).probe(output=good, input=bad)
    assert (redeemed(bench), bench.took_arena()) == (-1, True)
    assert redeemed(bench.begin(6, step=2, ticket=1).probe(output=good)) == -1
    assert bench.capture().step == 1
    assert redeemed(bench.begin(6, step=3, generation=2, ticket=1).probe(output=good)) == 0
    assert bench.borrowed(generation=2).step == 3


def test_an_audit_copies_one_live_request_and_not_always_the_same(new_bench):
    output, starts = torch.randn(8, 2, 4), torch.tensor([0, 1, 4, 6, 8])
    bench, kept = new_bench().flag(WANTED | ONE_REQUEST_WANTED, 0, 0), set()
    for step in range(1, 7):
        bench.begin(6, step, ticket=step).probe(output=output, query_starts=starts)
        saved = bench.borrowed().tensors["output"]
        assert same_bits(saved.tensor, output[saved.row_numbers()])
        kept.add((saved.first_row, len(saved.tensor)))
    assert kept == {(0, 1), (1, 3), (4, 2)}


def test_while_paused_nothing_is_scanned(new_bench):
    bad = with_nan(torch.randn(6, 8), 1, 1)
    bench = new_bench().begin(layout.PAUSED).probe(output=bad, hazard=bad.clone())
    assert (bench.hits(), bench.peaks()) == ([], [-1, -1, -1])
    assert not site_words(bench.page, 3)[:, layout.SITE_HAZARD].any()
