"""Garbage block tables and lengths must never lead the copy out of bounds."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nanprobe.device import layout
from nanprobe.numerics.strides import span_bytes
from tests.conftest import HAS_GPU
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


@contextlib.contextmanager
def confined(reads, writes):
    """Checks the address of every load and store that Triton's interpreter makes."""
    from triton.runtime.interpreter import interpreter_builder as builder

    strays = []

    def checked(real, allowed, mask_position):
        bounds = [(each.data_ptr(), each.data_ptr() + len(span_bytes(each))) for each in allowed]

        def access(pointers, *rest, **options):
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            mask = rest[mask_position].data
            at = pointers.data.astype(np.uint64)
            inside = np.any([(at >= low) & (at <= high - width) for low, high in bounds], axis=0)
            strays.extend(at[mask & ~inside].tolist())
            mask &= inside  # report it, and do not crash
            return real(pointers, *rest, **options)

        return access

    load = checked(builder.create_masked_load, [*reads, *writes], 0)
    store = checked(builder.create_masked_store, writes, 1)
    with mock.patch.multiple(builder, create_masked_load=load, create_masked_store=store):
        yield strays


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

    reads = [*dense.values(), *index.values(), cache[:MAPPED]]
    with confined(reads, [bench.buffers.ledger, bench.buffers.arena]) as strays:
        bench.probe(cache=cache, **dense, **index)

    assert strays == []
    assert not (bench.buffers.arena.view(torch.float32) == UNMAPPED).any()
    assert bench.took_arena()
    capture = bench.capture()
    ids = capture.tensors["block_ids"].tensor
    assert same_bits(capture.tensors["cache"].tensor, cache[ids])
    if room == 1 << 16:
        used = [
            block
            for row, length in zip(index["table"].tolist(), index["lengths"].tolist(), strict=False)
            for place, block in enumerate(row)
            if place * PAGE < length
        ]
        valid = [block for block in used if 0 <= block < MAPPED]
        assert set(ids.tolist()) == {0, *valid}
        assert capture.bad_block_ids == len(used) - len(valid)
        assert same_bits(capture.tensors["table"].tensor, index["table"])


@pytest.mark.skipif(HAS_GPU, reason="the kernels are compiled on this machine")
def test_the_address_check_notices_a_stray_read():
    bench = Bench("triton", torch.device("cpu")).begin(4)
    tensor = torch.rand(4, 8)
    with confined([tensor[:3]], [bench.buffers.ledger]) as strays:
        bench.probe(output=tensor)
    assert min(strays) == tensor[3].data_ptr()
