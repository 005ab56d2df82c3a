"""The stand-in for the driver's memory mapping."""

import ctypes
import errno
import os

import pytest
import torch

from rig.virtual_memory import VirtualMemory, mapped_rows

GRANULE = VirtualMemory(0).granularity(0)


def is_readable(address):
    """The kernel refuses to copy from a page that would kill this process."""
    read_end, write_end = os.pipe()
    try:
        return os.write(write_end, (ctypes.c_char * 1).from_address(address)) == 1
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
        return False
    finally:
        os.close(read_end)
        os.close(write_end)


@pytest.fixture
def memory():
    return VirtualMemory(GRANULE)


@pytest.fixture
def start(memory):
    start = memory.reserve(4 * GRANULE)
    yield start
    memory.free_reserved(start, 4 * GRANULE)


def test_a_page_is_readable_only_from_set_access_until_unmap(memory, start):
    memory.map(start, GRANULE, memory.create(GRANULE, 0))
    assert not is_readable(start)
    memory.set_access(start, GRANULE, 0)
    assert (is_readable(start + GRANULE - 1), is_readable(start + GRANULE)) == (True, False)
    memory.unmap(start, GRANULE)
    assert not is_readable(start)


def test_memory_runs_out_until_it_is_released(memory):
    handle = memory.create(GRANULE, 0)
    with pytest.raises(RuntimeError, match="out of memory"):
        memory.create(GRANULE, 0)
    memory.release(handle)
    assert memory.free_bytes == GRANULE


def test_a_view_of_a_whole_reservation_is_cut_to_its_mapped_rows(memory, start):
    memory.map(start, GRANULE, memory.create(GRANULE, 0))
    memory.set_access(start, GRANULE, 0)
    addresses = (ctypes.c_char * (4 * GRANULE)).from_address(start)
    blocks = torch.frombuffer(addresses, dtype=torch.float16).view(32, 2, -1)
    lengths = [len(mapped_rows(each)) for each in (blocks, blocks[:, 1], blocks[:3], blocks[9:])]
    memory.unmap(start, GRANULE)
    assert lengths == [8, 8, 3, 0]
    assert len(mapped_rows(torch.ones(32, 4))) == 32
