"""Before the extensible KV cache: a platform that vLLM does not know, with fixed backends."""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from rig.inside.cpu_platform import DEVICE_MEMORY, OnTheCpu

_KV_CACHE_BYTES = 128 << 20


class OlderPlatform(OnTheCpu, Platform):
    # The CPU and out-of-tree values would each steer vLLM away from its GPU code.
    _enum = PlatformEnum.UNSPECIFIED

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        cache, compilation = vllm_config.cache_config, vllm_config.compilation_config
        # Naming the size skips vLLM's measurement of GPU memory.
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _KV_CACHE_BYTES
        if compilation.compile_sizes is None:
            compilation.compile_sizes = []
        # vLLM imports these passes on CUDA and ROCm only.
        compilation.pass_config.fuse_act_quant = compilation.pass_config.fuse_norm_quant = False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        default = "FLASHINFER_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        return str((selected_backend or AttentionBackendEnum[default]).get_path())

    @classmethod
    def get_mla_prefill_backend_cls(cls, *_: Any, **__: Any) -> Any:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

        return MLAPrefillBackendEnum.FLASH_ATTN.get_class()

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def supports_fp8(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return DEVICE_MEMORY

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        # Persistent Triton kernels launch this many programs, which the interpreter runs in turn.
        return 2
