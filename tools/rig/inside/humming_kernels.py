"""Swaps Humming's kernels for stand-ins. Its Python runs unchanged, and tunes for an H200."""

from types import SimpleNamespace

from rig.gpus import GPUS
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import humming

_MOE = "vllm.model_executor.layers.fused_moe"
_H200 = SimpleNamespace(
    index=0,
    name=GPUS["H200"].name,
    sm_count=GPUS["H200"].multiprocessors,
    sm_version=90,
    sm_major=9,
    is_ppu=False,
    l2_cache_size=60 << 20,
    max_smem_size=227 << 10,
    max_registers_per_sm=1 << 16,
    max_threads_per_sm=2048,
    memory_bandwidth_gbps=4800.0,
    tensorcore_tops={"float16": 989.0, "bfloat16": 989.0, "float8e4m3": 1979.0, "int8": 1979.0},
)


def install(binder: Binder) -> None:
    _pass_for_an_h200()
    ops = patchable("humming.ops")
    ops.convert_weight = binder.function(ops.convert_weight, "humming_load", humming.convert)
    ops.unpack_weight = binder.function(ops.unpack_weight, "humming_load", humming.unpack)
    unread = ["use_fused_e8m0_scale", "zero_point"]  # unless another option is set, which fails
    ops.repack_weight = binder.function(ops.repack_weight, "humming_load", humming.repack, unread)
    ops.process_mxfp4_w4a8_weight = binder.function(
        ops.process_mxfp4_w4a8_weight, "humming_load", humming.narrow_scales
    )
    ops.humming_gemm = binder.function(
        ops.humming_gemm, "moe_gemm", humming.gemm, ["compute_config", "locks"]
    )
    hints = ["activation_type", "quant_dtype", "group_scale_dtype", "hadamard_block_size"]
    ops.process_input = binder.function(
        ops.process_input, "moe_activation", humming.activate, hints
    )
    home, experts = (
        patchable(f"{_MOE}.{x}") for x in ("moe_fused_mul_sum", "experts.fused_humming_moe")
    )
    real = home.moe_fused_mul_sum
    summing = binder.function(real, "moe", humming.weighted_sum(real))
    home.moe_fused_mul_sum = experts.moe_fused_mul_sum = summing


def _pass_for_an_h200() -> None:
    device = patchable("humming.device")
    device.current_device._value = _H200
    device.DeviceInfo.__new__ = lambda cls, index=None: device.current_device
    patchable("humming.tune").get_device_index = lambda device=None: 0
    cuda = patchable("torch.cuda")  # the loader and the tuner switch to their device
    cuda._exchange_device = lambda index: -1
    cuda._maybe_exchange_device = lambda index: -1  # Dynamo wants another function
    patchable("vllm.utils.humming").num_compute_units = lambda index: _H200.sm_count
