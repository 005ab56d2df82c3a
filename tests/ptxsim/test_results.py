"""The simulator computes what the kernel's source says, and refuses what it does not know."""

import pytest
import torch

from ptxsim import SimulatorError, UnknownInstructionError
from ptxsim.assembler import assemble

pytestmark = pytest.mark.no_gpu


def integers(dtype, count, seed):
    """Of every magnitude, and never 0 or -1, by which not all can be divided."""
    info, random = torch.iinfo(dtype), torch.Generator().manual_seed(seed)
    values = torch.randint(info.min, info.max, (count,), generator=random)
    values >>= torch.randint(info.bits, (count,), generator=random)
    values[seed : seed + 2] = torch.tensor([info.min, info.max])
    return values.masked_fill((values == 0) | (values == -1), 3).to(dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_arithmetic_is_that_of_torch(simulated, dtype):
    x, y, results = integers(dtype, 128, 0), integers(dtype, 128, 1), torch.zeros(12, 128).to(dtype)
    simulated.arithmetic[(1,)](x, y, results)
    expected = [x + y, x - y, x * y, x.div(y, rounding_mode="trunc"), x.fmod(y)]
    expected += [x.minimum(y), x.maximum(y), (x & y) ^ ~(x | 5), x << (y & 7), x >> (y & 7)]
    expected += [torch.where(x < y, -x, y), (x >= y).to(dtype)]
    assert results.tolist() == [each.tolist() for each in expected]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_reductions_cross_lanes_and_warps(simulated, dtype):
    values, results = integers(dtype, 512, 77) // 2, torch.zeros(3, dtype=dtype)
    simulated.reductions[(1,)](values, results)
    assert results.tolist() == [values.sum(dtype=dtype), values.max(), values.min()]


def test_programs_run_in_another_order_at_each_launch(simulated):
    orders = []
    for _ in range(2):
        turns = torch.zeros(40, dtype=torch.int32)
        simulated.take_turns[(40,)](torch.zeros(1, dtype=torch.int32), turns)
        orders.append(turns.tolist())
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(40))
    assert sorted(orders[0]) != orders[0] != orders[1]


def test_programs_come_between_each_others_atomics(simulated):
    counter, failures = torch.zeros(2, 4, dtype=torch.int32)
    simulated.count_by_swapping[(40,)](counter, failures)
    assert (counter[0], failures[0] > 0) == (40, True)


def test_an_unknown_instruction_is_refused_though_it_would_not_run(simulated):
    with pytest.raises(UnknownInstructionError, match=r"`\w+\.f32 .*from kernels.py:\d+"):
        simulated.double[(1,)](torch.ones(1), torch.zeros(1, dtype=torch.int32))


@pytest.mark.parametrize(
    "statement",
    [
        "add.sat.s32 %r1, %r2, %r3",
        "add.cc.u32 %r1, %r2, %r3",
        "mul.hi.s32 %r1, %r2, %r3",
        "cvt.sat.u8.s32 %r1, %r2",
        "setp.lt.and.s32 %p1, %r1, %r2, %p2",
        "setp.lt.s32 %p1|%p2, %r1, %r2",
        "mov.u32 %r1, %clock",
        "mov.b32 %r1, 0f3F800000",
        "ld.local.b32 %r1, [%rd1]",
        "ld.global.nc.b32 %r1, [%rd1]",
        "atom.global.inc.u32 %r1, [%rd1], 1",
        "shfl.sync.up.b32 %r1, %r2, 1, 0, -1",
        "bfe.u32 %r1, %r2, %r3, 8",
        "bar.sync 1, 64",
        "call.uni vprintf, (param0)",
        ".local .b8 depot[8]",
        "trap",
    ],
)
def test_a_known_instruction_with_another_meaning_is_refused(statement):
    ptx = ".visible .entry kernel()\n{{\n{};\nret;\n}}\n".format
    assert len(assemble(ptx("add.s32 %r1, %r2, %r3")).lines) == 2
    with pytest.raises(UnknownInstructionError, match=statement.split()[0]):
        assemble(ptx(statement))


def test_a_kernel_that_does_not_compile_says_why(simulated):
    with pytest.raises(SimulatorError, match="no attribute 'stor'"):
        simulated.misspelt[(1,)](torch.ones(1))
