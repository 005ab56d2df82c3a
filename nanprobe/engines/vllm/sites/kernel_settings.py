"""What a backend tells its attention kernel besides the operands, so that a replay can too.

A kernel is chosen, and its work is split, by bounds and counts that a CUDA graph freezes. They
differ from graph to graph, so they go with the probe, as its values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nanprobe.engines.vllm import tactics

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata
    from vllm.v1.attention.backends.flashinfer import FlashInferImpl, FlashInferMetadata
    from vllm.v1.attention.backends.mla.flashattn_mla import FlashAttnMLADecodeMetadata
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata

TUNED = ("FLASHINFER_MLA",)  # the backends whose kernel FlashInfer's autotuner picks


@dataclass
class Settings:
    values: dict[str, int] = field(default_factory=dict)  # of this call; four at most
    constants: dict[str, Any] = field(default_factory=dict)  # of every call that has them
    requests: int | None = None  # padding included


def of_ordinary(backend: str) -> Callable[[Any, Any], Settings]:
    """Give the function that reads a call's settings from a backend's object and its metadata."""
    readers: dict[str, Callable[[Any, Any], Settings]] = {
        "FLASH_ATTN": _flash_attn,
        "FLASHINFER": _flashinfer,
        "TRITON_ATTN": _triton,
    }
    return readers.get(backend, lambda *_: Settings())


def of_mla_decode(backend: str, impl: Any, metadata: MLACommonMetadata[Any]) -> dict[str, int]:
    if backend == "FLASH_ATTN_MLA":
        assert metadata.decode is not None
        return _flash_attn_values(metadata.decode)
    # Only some backends have this, which is a bound and not a measure.
    longest_query = getattr(metadata.decode, "max_query_len", 0)
    values = {"max_seq_len": metadata.max_seq_len, "max_query_len": longest_query}
    if backend == "TOKENSPEED_MLA":
        values["min_splits"] = getattr(impl, "_min_split_kv", 1)  # earlier releases set none
    return values | {tactics.VALUE: tactics.finish()} if backend in TUNED else values


def _flash_attn(impl: FlashAttentionImpl, metadata: FlashAttentionMetadata) -> Settings:
    constants = {"fa_version": impl.vllm_flash_attn_version}
    return Settings(_flash_attn_values(metadata), constants, len(metadata.seq_lens))


def _flash_attn_values(
    metadata: FlashAttentionMetadata | FlashAttnMLADecodeMetadata,
) -> dict[str, int]:
    return {
        "max_seq_len": metadata.max_seq_len,
        "max_query_len": metadata.max_query_len,
        "num_splits": metadata.max_num_splits,
        "is_scheduled": int(metadata.scheduler_metadata is not None),
    }


def _triton(_: Any, metadata: TritonAttentionMetadata) -> Settings:
    values = {
        "max_seq_len": metadata.max_seq_len,
        "max_query_len": metadata.max_query_len,
        "split_threshold": metadata.seq_threshold_3D,
        "num_segments": metadata.num_par_softmax_segments,
    }
    return Settings(values, requests=len(metadata.seq_lens))


def _flashinfer(impl: FlashInferImpl, metadata: FlashInferMetadata) -> Settings:
    """A call has a kernel for its decodes, which come first, and another for its prefills."""
    constants: dict[str, Any] = {"bmm1_scale": impl.bmm1_scale, "bmm2_scale": impl.bmm2_scale}
    values = dict.fromkeys(("max_seq_len", "max_query_len", "max_ragged_decode_len"), 0)
    prefill: Any = metadata.prefill
    decode: Any = metadata.decode
    for phase, part in (("prefill", prefill), ("decode", decode)):
        if hasattr(part, "wrapper"):  # one of FlashInfer's own kernels, planned on the host
            constants[f"{phase}_kernel"] = "wrapper"
        elif part is not None:
            # Only a decode has a choice, and none in earlier releases.
            chosen = getattr(part, "kernel", None)
            constants[f"{phase}_kernel"] = chosen.value if chosen else "trtllm-gen"
            values["max_seq_len"] = part.max_seq_len
    values["max_query_len"] = getattr(prefill, "max_q_len", 0)
    if getattr(decode, "q_cu_seq_lens", None) is not None:
        values["max_ragged_decode_len"] = decode.q_len_per_req
    values["num_decodes"] = metadata.num_decodes
    return Settings(values, constants, metadata.num_decodes + metadata.num_prefills)
