"""Small kernels for the simulator's own tests. Most have a mistake that an argument switches on."""

import triton
import triton.language as tl

THREADS = tl.constexpr(128)


@triton.jit
def arithmetic(left, right, results):
    lanes = tl.arange(0, THREADS)
    x, y = tl.load(left + lanes), tl.load(right + lanes)
    values = (
        x + y,
        x - y,
        x * y,
        x // y,
        x % y,
        tl.minimum(x, y),
        tl.maximum(x, y),
        (x & y) ^ ~(x | 5),
        x << (y & 7),
        x >> (y & 7),
        tl.where(x < y, -x, y),
        (x >= y).to(x.dtype),
    )
    for index in tl.static_range(len(values)):
        tl.store(results + index * THREADS + lanes, values[index])


@triton.jit
def reductions(values, results):
    given = tl.load(values + tl.arange(0, 4 * THREADS))
    tl.store(results, tl.sum(given))
    tl.store(results + 1, tl.max(given))
    tl.store(results + 2, tl.min(given))


@triton.jit
def take_turns(counter, turns):
    tl.store(turns + tl.program_id(0), tl.atomic_add(counter, 1))


@triton.jit
def count_by_swapping(counter, failures):
    """Fails to swap only if another program comes between its two atomics."""
    seen = tl.atomic_add(counter, 0)
    while tl.atomic_cas(counter, seen, seen + 1) != seen:
        tl.atomic_add(failures, 1)
        seen = tl.atomic_add(counter, 0)


@triton.jit(do_not_specialize=["count"])
def copy(source, target, count):
    lanes = tl.arange(0, THREADS)
    tl.store(target + lanes, tl.load(source + lanes, mask=lanes < count), mask=lanes < count)


@triton.jit(do_not_specialize=["address"])
def copy_vectors_from(address, target):
    lanes = tl.arange(0, 4 * THREADS)
    source = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    tl.store(target + lanes, tl.load(source + lanes))


@triton.jit(do_not_specialize=["address"])
def store_at(address):
    tl.store(address.to(tl.pointer_type(tl.int32)), 7)


@triton.jit(do_not_specialize=["stride", "factor"])
def store_own(words, stride, factor):
    tl.store(words + tl.program_id(0) * stride, 1 + tl.program_id(0) * factor)


@triton.jit(do_not_specialize=["is_plain"])
def read_a_counter(counter, seen, is_plain):
    if tl.program_id(0) == 0:
        tl.atomic_add(counter, 1)
    elif is_plain != 0:
        tl.store(seen + tl.program_id(0), tl.load(counter))
    else:
        tl.store(seen + tl.program_id(0), tl.atomic_add(counter, 0))


@triton.jit(do_not_specialize=["has_barrier"])
def reverse(scratch, results, has_barrier):
    lanes = tl.arange(0, THREADS)
    tl.store(scratch + lanes, lanes + 1)
    if has_barrier != 0:
        tl.debug_barrier()
    tl.store(results + lanes, tl.load(scratch + THREADS - 1 - lanes))


@triton.jit(do_not_specialize=["threads"])
def barrier_in_some(threads):
    thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    if thread < threads:
        tl.debug_barrier()


@triton.jit
def wait_for(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass


@triton.jit
def double(values, is_wanted):
    if tl.load(is_wanted) != 0:
        tl.store(values, tl.load(values) * 2.0)


@triton.jit
def misspelt(values):
    tl.stor(values, 1)
