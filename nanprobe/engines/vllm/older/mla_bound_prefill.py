"""MLA's prefill in 0.18 and 0.20: no backend object, but two methods bound at construction."""

from typing import Any

from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.older import mla_whole_chunks
from nanprobe.engines.vllm.sites.mla_probes import after_new_tokens

_METHOD = "_run_prefill_new_tokens"
# By the bound method's suffix, the name that later releases give the same kernel.
_NAMES = {"fa": "FLASH_ATTN", "fi": "FLASHINFER", "trtllm_ragged": "TRTLLM_RAGGED"}


def is_present(layer: Any) -> bool:
    return hasattr(layer.impl, _METHOD)


class BoundPrefill:
    """Stands in for the prefill backend object of later releases."""

    def __init__(self, impl: Any) -> None:
        self._impl, self.scale = impl, impl.scale
        suffix = getattr(impl, _METHOD).__name__.removeprefix(f"{_METHOD}_")
        self._name: str = _NAMES.get(suffix, suffix.upper())
        self.vllm_flash_attn_version = impl.vllm_flash_attn_version if suffix == "fa" else None

    def get_name(self) -> str:
        return self._name

    def watch(self) -> None:
        observe(self._impl, _METHOD, after=self._after_new_tokens)
        observe(self._impl, "_run_prefill_context_chunk", after=self._after_context_chunk)
        mla_whole_chunks.watch_merge()

    def _after_new_tokens(
        self, result: Any, prefill: Any, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool
    ) -> None:
        after_new_tokens(_usual(result, v), self, q, k, v)

    def _after_context_chunk(
        self, result: Any, prefill: Any, chunk_idx: int, q: Tensor, k: Tensor, v: Tensor
    ) -> None:
        mla_whole_chunks.after_context_chunk(_usual(result, v), self, chunk_idx, q, k, v)


def _usual(result: Any, v: Tensor) -> tuple[Tensor, Tensor | None]:
    """Trim FA2's padded output, and turn cuDNN's LSE into heads by tokens like the others."""
    output, lse = result if isinstance(result, tuple) else (result, None)
    is_usual = lse is not None and lse.shape == (output.shape[1], len(output))
    return output[..., : v.shape[-1]], lse if is_usual else None
