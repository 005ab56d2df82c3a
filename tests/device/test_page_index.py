"""A step's list of KV pages, and the copy that follows such a list."""

import functools
from unittest import mock

import pytest
import torch

from nanprobe.device.kernels import page_index
from nanprobe.device.kernels.launcher import Launcher
from nanprobe.device.page_index import PageIndex, Requests
from ptxsim import Simulated
from tests.device.harness import same_bits, with_nan

MOST = 1100  # more than one program reads at a time
_compiled = functools.cache(lambda capability: Simulated(page_index.index_kernel, capability))


@pytest.fixture
def fill(target):
    kernels, device, capability = target

    def run(slots, rows, lengths, queries, *, extra=0, page_size=1, room=4000):
        given = [x.to(device) if torch.is_tensor(x) else x for x in (slots, rows, lengths, queries)]
        launch = page_index.LAUNCHER
        if capability:
            kernel = _compiled(capability)
            kernel.readable = [each for each in given if torch.is_tensor(each)]

            def launch(grid, *arguments):
                with kernel.running(arguments):
                    Launcher(kernel.function)(grid, *arguments)

        with mock.patch.object(page_index, "LAUNCHER", launch):
            index = PageIndex(given[0].device, kernels, MOST, room)
            index.words[: 3 * MOST + 2] = 77  # as an earlier step left them
            index.query_starts[0] = index.page_starts[0] = 0
            index.page_size = page_size
            index.fill(Requests(*given, extra))
        return index

    return run


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_request_gets_its_pages_and_the_rest_get_none(fill, page_size, dtype):
    slots = torch.randint(1 << 20, (5, 2100), dtype=torch.int32)
    rows, lengths, queries = torch.tensor([[3, 0, 4], [2050, 0, 33], [7, 0, 2]], dtype=dtype)
    index = fill(slots, rows, lengths, queries, page_size=page_size)
    pages = [slots[3, :2050:page_size], slots[4, :33:page_size]]
    first, total = len(pages[0]), sum(map(len, pages))
    assert index.pages[:total].tolist() == (torch.cat(pages) // page_size).tolist()
    assert index.lengths.tolist() == [2050, 0, 33] + [0] * (MOST - 3)
    assert index.query_starts.tolist() == [0, 7, 7] + [9] * (MOST - 2)
    assert index.page_starts.tolist() == [0, first, first] + [total] * (MOST - 2)


def test_wild_indices_and_a_short_list_stay_in_bounds(fill):
    slots = torch.arange(40, dtype=torch.int32).view(4, 10)
    rows, lengths = torch.tensor([[-5, 99, 1], [1 << 40, 3, -9]])
    index = fill(slots, rows, lengths, 3, extra=2, room=12)
    assert index.pages.tolist() == [*range(10), 30, 31]
    assert index.lengths[:3].tolist() == [10, 5, 0]
    assert (index.page_starts[3].item(), index.query_starts[:4].tolist()) == (15, [0, 3, 6, 9])


@pytest.mark.parametrize(("bad", "kept"), [(0, [0, 7, 8, 9, 5, 3]), (2, [0, 9, 5, 2, 3])])
def test_a_hit_copies_the_pages_that_a_list_names(new_bench, bad, kept):
    """The last request's pages do not all fit in the list."""
    listed, cache = torch.tensor([7, 8, 9, 4, 5, 2, 3], dtype=torch.int32), torch.randn(10, 1, 8)
    operands = {"output": with_nan(torch.randn(3, 2, 8), bad, 0, 0), "cache": cache}
    operands |= {"table": listed.as_strided((3, 7), (0, 1)), "lengths": torch.tensor([3, 2, 4])}
    operands |= {"key_starts": torch.tensor([0, 3, 5, 9]), "query_starts": torch.arange(4)}
    bench = new_bench()
    bench.sites[0].page_size = 1
    tensors = bench.begin(3).probe(**operands).capture().tensors
    assert sorted(tensors["block_ids"].tensor.tolist()) == sorted(kept)
    assert same_bits(tensors["cache"].tensor, cache[tensors["block_ids"].tensor])
