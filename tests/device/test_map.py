"""An operand whose rows lie in slots, with stale ones between them, is read through its map."""

import pytest
import torch

from nanprobe.device import layout
from nanprobe.device.operands import OperandTable
from nanprobe.operations.moe import MOE
from tests.device import harness
from tests.device.harness import same_bits, with_nan

SLOTS = 40
# Row 2 has no slot that exists, and the last row is padding.
PLACES = torch.tensor([[7, 3, -1], [0, 39, 12], [-1, SLOTS, -9], [20, 21, 5], [1, 2, 4]]).int()
LIVE = 4


@pytest.fixture(autouse=True)
def _moe_operands(monkeypatch):
    monkeypatch.setattr(harness, "OPERANDS", OperandTable(MOE.operands))


def slots_of(width):
    """The slots that no live row has hold NaN, and so does the memory on both sides of them all."""
    slots = torch.full((SLOTS + 20, width), torch.nan).bfloat16()[10:-10]
    used = [0, 3, 5, 7, 12, 20, 21, 39]
    slots[used] = torch.randn(len(used), width).bfloat16()
    return slots


def gathered(slots):
    zero = torch.zeros_like(slots[0])
    rows = [[slots[at] if 0 <= at < SLOTS else zero for at in row] for row in PLACES.tolist()]
    return torch.stack([torch.stack(row) for row in rows])


@pytest.mark.parametrize("width", [5, 264, 3584])
def test_only_the_live_rows_slots_are_scanned(new_bench, width):
    slots = slots_of(width)
    slots[21, -1] = -300
    bench = new_bench().begin(LIVE).probe(output=slots, output_slots=PLACES)
    assert (bench.hits(), bench.peaks()[0]) == ([], 300)


@pytest.mark.parametrize("width", [5, 264, 3584])
def test_a_bad_slot_is_its_rows_and_the_copy_is_gathered(new_bench, width):
    slots = with_nan(with_nan(slots_of(width), 39, -1), 20, 0)
    bench = new_bench()
    bench.buffers.arena.fill_(-1)
    # The input lies where a plain operand of the gathered shape would.
    bench.begin(LIVE).probe(output=slots, output_slots=PLACES, shared_input=slots[3:8])
    assert bench.hits() == [(0, [1, 3], layout.BAD_OUTPUT)]
    kept = bench.capture().tensors
    assert kept.keys() == {"output", "shared_input"}
    assert same_bits(kept["output"].tensor, gathered(slots))
    assert same_bits(kept["shared_input"].tensor, slots[3:8])


def test_with_little_room_the_bad_row_is_gathered(new_bench):
    slots = with_nan(slots_of(264), 5, 100)
    bench = new_bench(arena_bytes=layout.HEADER_BYTES + 2 * 3 * 264 * 2)
    output = bench.begin(LIVE).probe(output=slots, output_slots=PLACES).capture().tensors["output"]
    assert output.first_row == 3
    assert same_bits(output.tensor, gathered(slots)[3:4])
