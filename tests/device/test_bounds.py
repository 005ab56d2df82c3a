"""Garbage block tables and lengths must never lead the copy out of bounds."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanprobe.device import layout
from ptxsim import KernelFaultError
from ptxsim.probe import simulate
from tests.device.harness import Bench, same_bits, with_nan

PAGE, BLOCKS, MAPPED = 4, 12, 8
UNMAPPED = 777.0


def garbage(dtype, *shape):
    info = torch.iinfo(dtype)
    edges = st.sampled_from([info.min, info.max, -1, MAPPED, BLOCKS])
    number = st.integers(-3, 20) | edges | st.integers(info.min, info.max)
    count = int(np.prod(shape))
    return st.lists(number, min_size=count, max_size=count).map(
        lambda values: torch.tensor(values, dtype=dtype).view(shape)
    )


@st.composite
def indices(draw):
    dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    count = st.integers(1, 4)  # they need not even agree on the number of requests
    return {
        "table": draw(garbage(dtype, draw(count), 3)),
        "lengths": draw(garbage(dtype, draw(count))),
        "query_starts": draw(garbage(dtype, draw(count))),
        "key_starts": draw(garbage(dtype, draw(count))),
    }


def confined(bench, readable):
    """The simulator checks every address. On a GPU that is compute-sanitizer's job."""
    if not bench.simulation:
        return contextlib.nullcontext()
    return mock.patch.object(bench.simulation, "readable", readable)


@settings(max_examples=30)
@given(
    index=indices(),
    room=st.sampled_from([64, 700, 1500, 1 << 16]),
    pages_per_block=st.sampled_from([1, 4]),
)
def test_garbage_is_recorded_and_never_followed(new_bench, index, room, pages_per_block):
    cache = torch.rand(BLOCKS, PAGE, 16)
    cache[MAPPED:] = UNMAPPED
    dense = {"output": with_nan(torch.rand(3, 2, 4), 1, 1, 0), "k": torch.rand(20, 2, 4)}
    bench = new_bench(arena_bytes=layout.HEADER_BYTES + room)
    bench.sites[0].page_size = PAGE
    bench.sites[0].pages_per_block = pages_per_block
    bench.begin(3, mapped_blocks=MAPPED // pages_per_block).buffers.arena.zero_()

    with confined(bench, [*dense.values(), *index.values(), cache[:MAPPED]]):
        bench.probe(cache=cache, **dense, **index).settle()

    assert not (bench.buffers.arena.view(torch.float32) == UNMAPPED).any()
    assert bench.took_arena()
    capture = bench.capture()
    ids = capture.tensors["block_ids"].tensor
    assert same_bits(capture.tensors["cache"].tensor, cache[ids])
    if room == 1 << 16:
        used, starts = [], index["query_starts"].tolist() + [0] * 5
        requests = zip(index["table"].tolist(), index["lengths"].tolist(), strict=False)
        for request, (row, length) in enumerate(requests):
            own = [block for place, block in enumerate(row) if place * PAGE < length]
            used += own if starts[request] <= 1 < starts[request + 1] else own[-1:]
        valid = [block for block in used if 0 <= block < MAPPED]
        assert set(ids.tolist()) == {0, *valid}
        assert capture.bad_block_ids == len(used) - len(valid)
        assert same_bits(capture.tensors["table"].tensor, index["table"])


@pytest.mark.no_gpu
def test_the_address_check_notices_a_stray_read():
    tensor = torch.rand(4, 8)
    stray = f"read out of bounds at scan.py.*address {tensor[3].data_ptr():#x}"
    with simulate() as simulation:
        bench = Bench("triton", torch.device("cpu"), simulation=simulation).begin(4)
        with confined(bench, [tensor[:3]]), pytest.raises(KernelFaultError, match=stray):
            bench.probe(output=tensor)
