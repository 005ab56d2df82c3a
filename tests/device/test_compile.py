"""The interpreter accepts kernels that the compiler refuses, and hides their variants."""

import pytest
import torch

from bench import compiler, variants
from nanprobe.device import kernels, layout
from nanprobe.numerics.formats import FLOATS
from tests.device.harness import OPERANDS

# Triton specialises on 1, on multiples of 16, and on what fits in 32 bits.
NUMBERS = (0, 1, 16, 17, 1 << 31, 1 << 40, -1, -16, -(1 << 40))
LEDGER = torch.zeros(64, dtype=torch.int64)
CODES = list(OPERANDS.codes.values())


@pytest.fixture(scope="module")
def compiled():
    return compiler.describe(*variants.TARGETS)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_the_healthy_path_stays_lean(compiled, target):
    figures = compiled[target]
    assert (figures["spills"], figures["calls"], figures["atomics"]) == (0, 0, 1)
    assert (figures["registers"], figures["loads_in_flight"]) == (96, 8)
    assert figures["instructions_per_load"] < 24
    # Beyond CUDA's default, the driver would reserve more for every thread that the GPU can hold.
    assert figures["stack_bytes"] <= 1024


@pytest.mark.slow
def test_the_kernels_compile_for_amd(compiled):
    assert compiled["gfx942"]["wide_loads"] > 0


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_each_kernel_has_one_variant(target):
    with variants.watch(target) as (begin, probe):
        kernels.probe(LEDGER, LEDGER, [], [], [0])
        for number in NUMBERS:
            kernels.begin(LEDGER, [number] * (4 + layout.SPACES))
            for dtype in FLOATS:
                memory = torch.zeros(17, 16, 32).to(dtype)
                for tensor in (memory, memory[:1], memory[1:, :, 1:], memory.mT):
                    call = [number] * layout.COUNT
                    kernels.probe(LEDGER, LEDGER, [tensor] * len(CODES), CODES, call)
        assert (len(begin.by_key), len(probe.by_key)) == (1, 1)

        begin[(1,)](LEDGER, (1,) * 7, layout.FINGERPRINT)  # as it would be without the tags
        assert len(begin.by_key) == 2
