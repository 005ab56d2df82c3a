"""Compiles the kernels for each target, with no GPU, and prints what it saw as JSON.

It is a process of its own because the other tests run Triton's interpreter.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from nanprobe.device import kernels, layout
from nanprobe.device.kernels.entry import begin_kernel, probe_kernel
from nanprobe.device.launch import arrange
from nanprobe.numerics.formats import FLOATS
from tests.device.harness import OPERANDS

TARGETS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# Triton specialises on 1, on multiples of 16, and on what fits in 32 bits.
NUMBERS = (0, 1, 16, 17, 1 << 31, 1 << 40)
LEDGER = torch.zeros(64, dtype=torch.int64)


def begin_calls():
    for number in NUMBERS:
        yield kernels.begin_arguments(LEDGER, [number] * (4 + layout.SPACES))


def probe_calls():
    yield kernels.probe_arguments(LEDGER, LEDGER, arrange([], []), [0])
    for dtype in FLOATS:
        memory = torch.zeros(17, 16, 32).to(dtype)
        for tensor in (memory, memory[:1], memory[1:, :, 1:], memory.mT):
            launch = arrange([tensor] * len(OPERANDS.codes), list(OPERANDS.codes.values()))
            for number in NUMBERS:
                yield kernels.probe_arguments(LEDGER, LEDGER, launch, [number] * layout.COUNT)


def compile_variants(kernel, calls, target):
    """Triton's own binder says which variant each call would select."""
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    given = kernels.NVIDIA_OPTIONS if target.backend == "cuda" and kernel is probe_kernel else {}
    variants = {repr((bound := bind(*arguments, **given))[1]): bound for arguments in calls}
    for bound in variants.values():
        options, signature, constants, attributes = kernel._pack_args(backend, given, *bound)
        source = ASTSource(kernel, signature, constants, attributes)
        code = triton.compile(source, target=target, options=vars(options)).asm
        assembly = code.get("ptx") or code["amdgcn"]
        yield {
            "binary_bytes": len(code.get("cubin") or code["hsaco"]),
            "is_capped": ".maxnreg 128" in assembly,
            "has_16_byte_loads": "ld.global.v4.b32" in assembly or "load_dwordx4" in assembly,
        }


if __name__ == "__main__":
    report = {
        name: {
            "begin": list(compile_variants(begin_kernel, begin_calls(), target)),
            "probe": list(compile_variants(probe_kernel, probe_calls(), target)),
        }
        for name, target in TARGETS.items()
    }
    print(json.dumps(report))
