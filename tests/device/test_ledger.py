"""Who is first, who is a victim, and who gets the arena."""

import torch

from nanprobe.device import layout
from nanprobe.device.layout import BAD_INPUT, BAD_OUTPUT
from nanprobe.device.ledger import site_words
from tests.device.harness import same_bits, with_nan


def rows(*bad, count=6):
    return with_nan(torch.randn(count, 40), list(bad), 7)


def test_the_first_site_keeps_the_blame_and_the_arena(new_bench):
    first = rows(2)
    bench = new_bench().begin(6).probe(0, output=rows()).probe(2, output=first)
    bench.probe(1, output=rows(2), input=rows(2))
    assert bench.hits() == [(2, [2], BAD_OUTPUT)]
    assert bench.orders() == [1, 3, 2]
    capture = bench.capture()
    assert capture.site == 2
    assert same_bits(capture.tensors["output"].tensor, first)


def test_other_rows_going_bad_later_are_a_second_hit(new_bench):
    bench = new_bench().begin(6).probe(0, output=rows(1)).probe(1, output=rows(1, 4))
    assert bench.hits() == [(0, [1], BAD_OUTPUT), (1, [4], BAD_OUTPUT)]
    assert bench.capture().site == 0


def test_an_input_whose_nan_was_erased_is_still_a_hit(new_bench):
    assert new_bench().begin(6).probe(output=rows(), input=rows(3)).hits() == [(0, [3], BAD_INPUT)]


def test_an_input_overwritten_in_place_is_not_evidence(new_bench):
    bench = new_bench().begin(6)
    both = rows(3).to(bench.device)
    assert bench.probe(output=both, input=both).hits() == [(0, [3], BAD_OUTPUT)]
    kept = bench.capture().tensors
    assert kept["input"].aliases(kept["output"])


def test_live_rows_count_from_the_row_base(new_bench):
    bench = new_bench().begin(12).probe(row_base=10, output=rows(1, 2, 3))
    assert bench.hits() == [(0, [11], BAD_OUTPUT)]


def test_with_no_live_rows_a_site_only_shows_that_it_ran(new_bench):
    bench = new_bench().begin(0).probe(1, output=rows(0, 1)).probe(2)
    assert (bench.hits(), bench.orders(), bench.peaks()) == ([], [0, 1, 2], [-1, -1, -1])


def test_a_taken_arena_is_left_alone_until_it_is_armed_again(new_bench):
    first, second = rows(1), rows(5)
    bench = new_bench().begin(6, step=1).probe(0, output=first, values=(7, 1 << 40))
    bench.begin(6, step=2).probe(1, output=second)
    assert (bench.hits(), bench.took_arena()) == ([(1, [5], BAD_OUTPUT)], False)
    capture = bench.capture()
    assert (capture.step, capture.generation, capture.values[:2]) == (1, 1, [7, 1 << 40])
    assert same_bits(capture.tensors["output"].tensor, first)

    bench.begin(6, step=1 << 40, generation=2).probe(1, output=second)
    assert (bench.capture().step, bench.capture().generation) == (1 << 40, 2)


def test_negative_values_come_back_as_they_were_given(new_bench):
    values = [-1, -16, -(1 << 40), 0]
    assert new_bench().begin(6).probe(output=rows(1), values=values).capture().values == values


def test_a_muted_site_hits_but_leaves_the_arena_to_others(new_bench):
    bench = new_bench().flag(layout.MUTED, 0, 0)
    bench.begin(6).probe(0, output=rows(1)).probe(1, output=rows(1))
    assert (bench.hits(), bench.took_arena()) == ([(0, [1], BAD_OUTPUT)], False)
    assert bench.begin(6, step=2).probe(1, output=rows(1)).took_arena()


def test_a_poisoned_request_is_passed_over_only_where_it_reads_its_cache(new_bench):
    bench = new_bench()
    bench.sites[0].expects_poison = True
    bench.begin(6).buffers.mark(layout.TOKENS, 0, 2, layout.MARK_POISONED)
    bench.probe(0, output=rows(0)).probe(1, output=rows(0, 1))
    assert (bench.hits(), bench.took_arena()) == ([(1, [1], BAD_OUTPUT)], True)


def test_more_hits_than_the_ledger_holds_lose_only_the_last(new_bench):
    bench = new_bench(sites=18).begin(18)
    for site in range(18):
        bench.probe(site, output=rows(site, count=18))
    assert bench.hits() == [(site, [site], BAD_OUTPUT) for site in range(layout.MAX_HITS)]
    assert bench.orders() == list(range(1, 19))


def test_a_hazard_is_noted_with_no_live_rows_and_is_never_a_hit(new_bench):
    bench = new_bench().begin(0).probe(0, hazard=rows()).probe(1, output=rows(), hazard=rows(5))
    assert site_words(bench.page, 3)[:, layout.SITE_HAZARD].tolist() == [0, 1, 0]
    assert bench.begin(6).probe(1, output=rows(), hazard=rows(5)).hits() == []
