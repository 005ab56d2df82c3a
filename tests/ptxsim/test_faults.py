"""Each planted mistake is caught at its line, and the same kernel without it is not."""

import contextlib
import linecache
import re

import pytest
import torch

from ptxsim import KernelFaultError, Simulated, kernel, runner
from tests.ptxsim import kernels

pytestmark = pytest.mark.no_gpu


def words(count):
    return torch.zeros(count, dtype=torch.int32)


@contextlib.contextmanager
def caught(what, *sources):
    """`sources` are parts of the lines that must be blamed."""
    with pytest.raises(KernelFaultError, match=what) as raised:
        yield
    numbers = re.findall(r"kernels\.py:(\d+)", str(raised.value))
    blamed = "".join(linecache.getline(kernels.__file__, int(number)) for number in numbers)
    assert all(source in blamed for source in sources), blamed


def test_a_read_of_one_element_too_many(simulated):
    source, target = torch.arange(128, dtype=torch.int32)[:100], words(128)
    simulated.copy[(1,)](source, target, 100)
    assert target.tolist() == [*range(100), *[0] * 28]
    with caught(f"read out of bounds.*{source.data_ptr() + 400:#x}", "tl.load(source"):
        simulated.copy[(1,)](source, target, 101)


def test_a_write_of_one_element_too_many_is_not_carried_out(simulated):
    memory = words(128)
    with caught("write out of bounds", "tl.store(target"):
        simulated.copy[(1,)](words(128) + 1, memory[:100], 101)
    assert not memory[100:].any()


def test_a_write_to_what_may_only_be_read(simulated):
    simulated.store_at.readable = [word := words(1)]
    with caught("write out of bounds", "tl.store(address"):
        simulated.store_at[(1,)](word.data_ptr())


def test_a_vector_that_is_misaligned_or_only_starts_in_bounds(simulated):
    copy, memory, target = simulated.copy_vectors_from, words(516) + 1, words(512)
    copy.readable = [memory]
    copy[(1,)](memory[4:].data_ptr(), target)
    assert target.all()
    with caught("misaligned address", "tl.load(source"):
        copy[(1,)](memory[1:].data_ptr(), target)
    copy.readable = [memory[:511]]
    with caught("read out of bounds", "tl.load(source"):
        copy[(1,)](memory.data_ptr(), target)


def test_two_programs_that_store_different_values_in_one_place(simulated):
    neighbours = torch.zeros(20, dtype=torch.int8)
    simulated.store_own[(20,)](neighbours, 1, 1)
    assert neighbours.tolist() == list(range(1, 21))
    simulated.store_own[(20,)](neighbours, 0, 0)  # all store the same value
    with caught("race between programs", "tl.store(words"):
        simulated.store_own[(2,)](neighbours, 0, 1)


@pytest.mark.parametrize("programs", [2, 100])
def test_a_plain_read_of_what_another_program_adds_to_in_any_order(simulated, programs):
    simulated.read_a_counter[(programs,)](words(1), words(programs), 0)
    for _ in range(20):
        with caught("race between programs", "tl.load(counter)", "atomic_add(counter, 1)"):
            simulated.read_a_counter[(programs,)](words(1), words(programs), 1)


def test_a_missing_barrier_in_any_order(simulated):
    simulated.reverse[(1,)](words(128), results := words(128), 1)
    assert results.tolist() == list(range(128, 0, -1))
    for _ in range(20):
        with caught("race between warps", "tl.store(scratch", "tl.load(scratch"):
            simulated.reverse[(1,)](words(128), results, 0)


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        (r"bar\.sync\s+0;", "", "race between warps"),
        (r"(%r\d+), global_smem;", r"\1, 4096;", "out of bounds in shared memory"),
    ],
)
def test_a_reduction_whose_use_of_shared_memory_is_spoilt(monkeypatch, old, new, what):
    assemble = kernel.assemble
    monkeypatch.setattr(kernel, "assemble", lambda ptx: assemble(re.sub(old, new, ptx)))
    with caught(what):
        Simulated(kernels.reductions)[(1,)](words(512) + 1, words(3))


@pytest.mark.parametrize(("threads", "what"), [(64, "warps part ways"), (100, "lanes wait")])
def test_a_barrier_that_only_some_threads_reach(simulated, threads, what):
    simulated.barrier_in_some[(1,)](128)
    with caught(what, "debug_barrier"):
        simulated.barrier_in_some[(1,)](threads)


def test_a_division_by_zero(simulated):
    with caught("division by zero", "x // y"):
        simulated.arithmetic[(1,)](words(128), words(128), words(12 * 128))


def test_a_loop_that_does_not_end(simulated, monkeypatch):
    monkeypatch.setattr(runner, "MOST_STEPS", 10_000)
    simulated.wait_for[(1,)](words(1) + 1)
    with caught("a loop that does not end"):
        simulated.wait_for[(1,)](words(1))
