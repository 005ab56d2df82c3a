"""The interpreter accepts kernels that the compiler refuses, and hides their variants."""

import pytest
import torch
from triton.backends.compiler import GPUTarget

from bench import compiler, variants
from nanprobe.device import kernels, layout
from nanprobe.device.kernels.launcher import options_for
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
@pytest.mark.parametrize("kernel", ["probe", "scan"])
def test_the_healthy_path_stays_lean(compiled, target, kernel):
    figures = compiled[target][kernel]
    assert (figures["spills"], figures["calls"], figures["atomics"]) == (0, 0, 1)
    assert figures["loads_in_flight"] == 8
    assert figures["instructions_per_load"] < 24


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_each_kernel_is_small_and_waits_for_its_predecessor_before_any_access(compiled, target):
    assert compiled[target].keys() == kernels.LAUNCHERS.keys()
    for figures in compiled[target].values():
        assert figures["waits_first"]
        assert figures["registers"] <= 96
        # Beyond CUDA's default, the driver would reserve more for every thread that it can hold.
        assert figures["stack_bytes"] <= 1024


@pytest.mark.slow
def test_the_kernels_compile_for_amd(compiled):
    assert all(compiled["gfx942"][kernel]["wide_loads"] for kernel in ("probe", "scan", "copy"))


@pytest.mark.parametrize(
    ("target", "overlaps"),
    [(("cuda", 80, 32), False), (("cuda", 90, 32), True), (("hip", "gfx942", 64), False)],
)
def test_dependent_launch_is_for_hopper_and_later(target, overlaps):
    assert options_for(GPUTarget(*target), 96).get("launch_pdl", False) == overlaps


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_each_kernel_has_one_variant(target):
    with variants.watch(target) as seen:
        kernels.probe(LEDGER, LEDGER, [], [], [0])
        for number in NUMBERS:
            kernels.begin(LEDGER, [number] * (4 + layout.SPACES))
            kernels.scan_held(LEDGER, LEDGER, LEDGER, [number] * 4)
            for dtype in FLOATS:
                memory = torch.zeros(17, 16, 32).to(dtype)
                for tensor in (memory, memory[:1], memory[1:, :, 1:], memory.mT):
                    call = [number] * layout.COUNT
                    kernels.probe(LEDGER, LEDGER, [tensor] * len(CODES), CODES, call)
        assert {len(each.by_key) for each in seen.values()} == {1}

        seen["begin"]((1, 1, 1), LEDGER, (1,) * 7)  # as it would be without the tags
        assert len(seen["begin"].by_key) == 2
