"""The GPUs that the rig can pass for."""

from dataclasses import dataclass

GPUS_IN_A_HOST = 8


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int

    def flashinfer_variables(self) -> dict[str, str]:
        """Describe an install with FlashInfer's kernels, which must never be built or fetched."""
        return {
            "VLLM_HAS_FLASHINFER_CUBIN": "1",
            "FLASHINFER_CUDA_ARCH_LIST": "{}.{}a".format(*self.capability),
            "FLASHINFER_DISABLE_JIT": "1",
            "FLASHINFER_NO_DOWNLOAD": "1",
        }


GPUS = {
    "B200": Gpu("NVIDIA B200", (10, 0), 148, 179 << 30),
    "H200": Gpu("NVIDIA H200", (9, 0), 132, 140 << 30),
}
