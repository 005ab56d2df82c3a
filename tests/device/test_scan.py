"""Both implementations against the oracle, over every format and many layouts."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nanprobe.device import layout
from nanprobe.numerics.formats import FLOATS, as_integers, non_finite
from tests.device.harness import bad_rows, same_bits, with_nan

FP8 = [dtype for dtype in FLOATS if dtype.itemsize == 1]


def patterns(dtype):
    """Every bit pattern of a narrow format, or the edge cases of a wide one."""
    if dtype.itemsize == 1:
        return torch.arange(256).to(torch.uint8).view(dtype)
    if dtype.itemsize == 2:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    info = torch.finfo(dtype)
    values = torch.tensor([0, info.tiny / 2, 1, info.max, math.inf, math.nan], dtype=dtype)
    return torch.cat([values, -values])


@st.composite
def strided_tensors(draw):
    """A view with gaps, permuted axes and any alignment. All memory around it is NaN."""
    dtype = draw(st.sampled_from(list(FLOATS)))
    inner = st.lists(st.integers(1, 6), max_size=3) | st.lists(
        st.sampled_from([64, 130, 1031, 4100]), min_size=1, max_size=1
    )
    shape = [draw(st.integers(1, 5)), *draw(inner)]
    is_plain = draw(st.booleans())
    axes = list(range(len(shape)))
    strides, size = [0] * len(shape), 1 if is_plain else draw(st.integers(1, 2))
    for axis in axes[::-1] if is_plain else draw(st.permutations(axes)):
        strides[axis] = size
        size = size * shape[axis] + draw(st.sampled_from([0, 0, 3, 8]))
    offset = draw(st.integers(0, 9))
    memory = torch.full((offset + size + 16,), math.nan).to(dtype)
    tensor = memory.as_strided(shape, strides, offset)

    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    every = patterns(dtype)
    finite = every.double().isfinite()
    good, bad = as_integers(every)[finite], as_integers(every)[~finite]
    as_integers(tensor).copy_(good[torch.randint(len(good), shape, generator=random)])
    for _ in range(draw(st.integers(0, 2))):
        place = tuple(draw(st.sampled_from([0, n - 1]) | st.integers(0, n - 1)) for n in shape)
        as_integers(tensor)[place] = bad[draw(st.integers(0, len(bad) - 1))]
    if FLOATS[dtype].has_inf and draw(st.integers(0, 3)) == 0:
        row = draw(st.integers(0, shape[0] - 1))
        as_integers(tensor)[row] = as_integers(torch.tensor(-math.inf).to(dtype))
    return tensor


@given(
    tensor=strided_tensors(),
    name=st.sampled_from(["output", "masked", "logits"]),
    padding=st.integers(0, 2),
)
def test_hits_peak_and_copy_match_the_oracle(new_bench, tensor, name, padding):
    live = max(1, len(tensor) - padding)
    bench = new_bench().begin(live).probe(**{name: tensor})

    expected = bad_rows(tensor[:live], name)
    assert [rows for _, rows, _ in bench.hits()] == ([expected] if expected else [])
    if expected:
        kept = bench.capture().tensors[name]
        assert same_bits(kept.tensor, tensor)
        assert kept.tensor.stride() == tensor.stride()
        assert kept.source.storage_offset == tensor.storage_offset()
    elif tensor.dtype != torch.float64:  # of which only the top half is read
        values = tensor[:live].double()
        values = values[values.isfinite()]
        assert bench.peaks()[0] == (float(values.abs().max()) if len(values) else -1)


@pytest.mark.parametrize("dtype", list(FLOATS), ids=str)
def test_every_bit_pattern_is_classed_as_torch_classes_it(dtype):
    every = patterns(dtype)
    assert torch.equal(non_finite(every), ~every.double().isfinite())


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_pattern_through_the_probe(new_bench, dtype):
    tensor = patterns(dtype).view(32, 8)
    assert new_bench().begin(32).probe(output=tensor).hits()[0][1] == bad_rows(tensor)


def test_large_healthy_fp16_values_are_no_alarm(new_bench):
    bench = new_bench().begin(2).probe(output=torch.full((2, 4096), 65504.0).half())
    assert (bench.hits(), bench.peaks()[0]) == ([], 65504)


def test_a_row_whose_only_candidate_comes_last_is_not_empty(new_bench):
    logits = torch.full((3, 9001), -math.inf)
    logits[0, -1] = logits[2, 0] = 0
    flags = layout.BAD_OUTPUT | layout.EMPTY_ROW
    assert new_bench().begin(3).probe(logits=logits).hits() == [(0, [1], flags)]


def test_a_tensor_of_many_pieces(new_bench):
    tensor = with_nan(torch.ones(2, 530_000), 1, 529_999)
    tensor[0, -1] = -3
    bench = new_bench().flag(layout.MUTED, 0, 0).begin(1).probe(output=tensor)
    assert (bench.hits(), bench.peaks()[0]) == ([], 3)
    assert bench.begin(2).probe(output=tensor).hits()[0][1] == [1]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["output", "masked"])
def test_the_peak_is_found_in_each_part_of_a_word(new_bench, dtype, name):
    bench = new_bench(sites=4).begin(2)
    for place in range(4):
        tensor = torch.full((2, 9008), 3.75)
        tensor[1, 9000 + place] = (-1) ** place * 4
        bench.probe(place, **{name: tensor.to(dtype)})
    assert bench.peaks() == [4] * 4


def test_short_rows_with_gaps_are_scanned_without_the_gaps(new_bench):
    """As MLA's rotary keys lie in the projection's output."""
    memory = torch.full((4, 2112), math.nan, dtype=torch.bfloat16)
    keys = memory[:, None, 2048:].fill_(2)
    keys[2:, 0, 63] = math.inf
    bench = new_bench().begin(2).probe(output=keys)
    assert (bench.hits(), bench.peaks()[0]) == ([], 2)
    assert bench.begin(3).probe(output=keys).hits()[0][1] == [2]


@pytest.mark.parametrize("columns", [8, 1024], ids=["gathered", "vector"])
def test_offsets_beyond_32_bits(new_bench, columns):
    stride = (1 << 31) + 64  # the memory between the rows is never touched
    tensor = torch.empty(2 * stride + columns, dtype=torch.uint8).as_strided(
        (3, columns), (stride, 1)
    )
    tensor.fill_(0)
    tensor[2, 5] = 0x7F
    tensor = tensor.view(torch.float8_e4m3fn)
    bench = new_bench().begin(3).probe(masked=tensor)
    assert bench.hits()[0][1] == [2]
    kept = bench.capture().tensors["masked"]
    assert (kept.first_row, kept.source.strides) == (2, [stride, 1])
    assert same_bits(kept.tensor, tensor[2:])
