"""What the cold path keeps, with room to spare and without."""

import pytest
import torch

from nanprobe.device import layout
from tests.device.harness import same_bits, with_nan

PAGE = 4


def prefill():
    """Three requests. The second one's head 2 is bad. V is half of a wider tensor, as in MLA."""
    return {
        "output": with_nan(torch.randn(12, 4, 16).bfloat16(), 6, 2, 3),
        "input": torch.randn(12, 4, 24).bfloat16(),
        "k": torch.randn(300, 2, 24).bfloat16(),
        "v": torch.randn(300, 2, 32).bfloat16()[..., 16:],
        "query_starts": torch.tensor([0, 4, 9, 12], dtype=torch.int32),
        "key_starts": torch.tensor([0, 100, 200, 300]),
    }


def decode(dtype=torch.bfloat16, blocks=40):
    return {
        "output": with_nan(torch.randn(3, 2, 8), 1, 0, 0),
        "cache": torch.randn(blocks, 3, PAGE, 64).to(dtype)[:, 1],  # one layer of several
        "table": torch.tensor([[5, 6, 0, 0], [5, 9, 30, 2], [0, 0, 0, 0]], dtype=torch.int32),
        "lengths": torch.tensor([6, 13, 0], dtype=torch.int32),
        "query_starts": torch.tensor([0, 1, 2, 2], dtype=torch.int32),
    }


def captured(new_bench, operands, room):
    bench = new_bench(arena_bytes=layout.HEADER_BYTES + room)
    bench.sites[0].page_size = PAGE
    return bench.begin(12).probe(**operands).capture()


def test_with_room_everything_is_kept_with_its_strides(new_bench):
    operands = prefill()
    capture = captured(new_bench, operands, 1 << 20)
    assert capture.omissions == []
    for name, tensor in operands.items():
        assert same_bits(capture.tensors[name].tensor, tensor)
        assert capture.tensors[name].tensor.stride() == tensor.stride()


def test_with_less_room_the_bad_request_is_kept(new_bench):
    operands = prefill()
    capture = captured(new_bench, operands, 30_000)
    kept = capture.tensors
    assert "one request" in capture.omissions[0]
    for name, start, stop in (("output", 4, 9), ("input", 4, 9), ("k", 100, 200), ("v", 100, 200)):
        assert (kept[name].first_row, kept[name].head) == (start, None)
        assert same_bits(kept[name].tensor, operands[name][start:stop])
    assert kept["key_starts"].tensor.tolist() == [0, 100, 200, 300]


def test_with_still_less_the_bad_head_and_its_key_head_are_kept(new_bench):
    operands = prefill()
    kept = captured(new_bench, operands, 10_000).tensors
    assert same_bits(kept["output"].tensor, operands["output"][4:9, 2:3])
    assert same_bits(kept["v"].tensor, operands["v"][100:200, 1:2])
    assert (kept["input"].head, kept["k"].head, kept["v"].source.strides) == (2, 1, [64, 32, 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8], ids=["scanned", "unscanned"])
def test_a_hazard_takes_no_room_however_far_apart_its_parts_lie(new_bench, dtype):
    null_block = torch.zeros(2, 4000, PAGE, 8, dtype=dtype).transpose(0, 1)[:1]  # keys, then values
    operands = prefill()
    capture = captured(new_bench, operands | {"hazard": null_block}, 100_000)
    assert (capture.omissions, capture.tensors.keys()) == ([], operands.keys())


def test_what_cannot_fit_is_named(new_bench):
    capture = captured(new_bench, prefill(), 1000)
    assert sorted(capture.omitted) == ["k", "v"]
    assert {"output", "input", "query_starts", "key_starts"} == capture.tensors.keys()


def test_without_requests_the_rows_around_the_bad_one_are_kept(new_bench):
    tensor = with_nan(torch.randn(64, 100), 40, 0)
    bench = new_bench(arena_bytes=20_000).begin(64).probe(masked=tensor)
    kept = bench.capture().tensors["masked"]
    assert kept.first_row == 32
    assert same_bits(kept.tensor, tensor[32:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_referenced_pages_are_kept_whole_and_once(new_bench, dtype):
    operands = decode(dtype)
    capture = captured(new_bench, operands, 1 << 20)
    ids = capture.tensors["block_ids"].tensor.tolist()
    assert (sorted(ids), capture.omissions) == ([0, 2, 5, 6, 9, 30], [])
    for place, block in enumerate(ids):
        assert same_bits(capture.tensors["cache"].tensor[place], operands["cache"][block])


@pytest.mark.parametrize(
    ("bad", "kept"),
    [
        ({"output": 0}, [0, 1, 2, 3, 6, 9]),
        ({"input": 2}, [0, 3, 4, 5, 6, 9]),
        ({"output": 3, "input": 1}, [0, 3, 4, 5, 6, 7, 8, 9]),
        ({}, list(range(10))),
    ],
    ids=["output", "input", "two-requests", "a-healthy-capture"],
)
def test_of_a_healthy_request_beside_a_bad_one_only_the_newest_page_is_kept(new_bench, bad, kept):
    operands = {name: torch.randn(4, 2, 8) for name in ("output", "input")}
    for name, row in bad.items():
        operands[name][row, 1, 7] = torch.nan
    operands |= {"cache": torch.randn(10, PAGE, 8), "table": torch.arange(1, 10).view(3, 3)}
    operands |= {"lengths": torch.tensor([9, 12, 10]), "query_starts": torch.tensor([0, 1, 3, 4])}
    bench = new_bench().flag(layout.WANTED, 0, 0)
    bench.sites[0].page_size = PAGE
    capture = bench.begin(4, ticket=1).probe(**operands).capture()
    ids = capture.tensors["block_ids"].tensor
    assert (sorted(ids.tolist()), capture.omissions) == (kept, [])
    assert same_bits(capture.tensors["cache"].tensor, operands["cache"][ids])


def test_when_pages_do_not_fit_those_that_explain_the_fault_do(new_bench):
    operands = decode()
    operands["cache"][5, 1, 9] = torch.nan  # in the bad request's oldest page
    capture = captured(new_bench, operands, 3 * PAGE * 64 * 2 + 400)
    assert sorted(capture.tensors["block_ids"].tensor.tolist()) == [0, 2, 5]
    assert "3 of 5 KV pages" in capture.omissions[-1]


def test_operands_that_overlap_on_the_device_overlap_in_the_copy(new_bench):
    bench = new_bench().begin(4)
    both = torch.randn(4, 2, 16, device=bench.device)
    output = with_nan(torch.randn(4, 2), 0, 0)
    kept = bench.probe(output=output, k=both[..., :8], v=both[..., 8:]).capture().tensors
    assert kept["v"].tensor.data_ptr() - kept["k"].tensor.data_ptr() == 8 * 4
    assert same_bits(kept["v"].tensor, both[..., 8:].cpu())
