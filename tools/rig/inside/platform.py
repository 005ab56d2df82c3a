"""vLLM's own CUDA platform, computing on the CPU. It chooses the backends and the defaults."""

from typing import Any
from unittest import mock

from vllm.platforms import cuda
from vllm.platforms.cuda import CudaPlatformBase

from rig import environment
from rig.gpus import GPUS_IN_A_HOST
from rig.inside.cpu_platform import OnTheCpu

_WITH_STAND_INS = {"FLASHINFER_MLA", "TRITON_MLA", "FLASHINFER", "FLASH_ATTN", "TRITON_ATTN"}
_WITH_STAND_INS |= {"FLASH_ATTN_MLA", "FLASHMLA", "FLASH_ATTN_MLA_SPARSE_FA4"}
_WITH_STAND_INS |= {"FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE"}


class RigPlatform(OnTheCpu, CudaPlatformBase):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        OnTheCpu.check_and_update_config(vllm_config)
        CudaPlatformBase.check_and_update_config(vllm_config)
        if vllm_config.model_config and vllm_config.model_config.enable_sleep_mode:
            # The default backend would capture graphs into a pool of CUDA's allocator.
            vllm_config.model_config.sleep_mode_backend = "rig"

    @classmethod
    def get_valid_backends(cls, *args: Any, **kwargs: Any) -> Any:
        """CUDA's order of preference, among the attention backends that can run here."""
        preferred = cuda._get_backend_priorities

        def runnable(**layer: Any) -> list[Any]:
            return [backend for backend in preferred(**layer) if backend.name in _WITH_STAND_INS]

        with mock.patch.object(cuda, "_get_backend_priorities", runnable):
            return super().get_valid_backends(*args, **kwargs)

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        """Without Inductor, CUDA would prefer its C kernels for norms and RoPE."""
        priority = super().get_default_ir_op_priority(vllm_config)
        for operation, providers in vars(priority).items():
            setattr(priority, operation, [each for each in providers if each != "vllm_c"])
        return priority

    def is_cumem_allocator_available(self) -> bool:
        return True

    @classmethod
    def device_count(cls) -> int:
        return GPUS_IN_A_HOST

    @classmethod
    def is_fully_connected(cls, device_ids: list[int]) -> bool:
        return True

    @classmethod
    def is_integrated_gpu(cls, device_id: int | None = 0) -> bool:  # type: ignore[override]
        return False

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return environment.gpu().memory

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return environment.gpu().multiprocessors
