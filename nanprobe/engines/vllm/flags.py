"""vLLM's flags for a record: those that start a server like it, and those that avoid its fault."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nanprobe.engines.profile import Alternatives, flags_for, release_of, section
from nanprobe.incident.record import Record
from nanprobe.operations import kind_named

RELEASE = (0, 35)
PREFILL = "--attention-config.mla_prefill_backend"
FLASH_ATTN_VERSION = "--attention-config.flash_attn_version"
MLA_BACKENDS = ("FLASHINFER_MLA", "FLASH_ATTN_MLA", "FLASHMLA", "TOKENSPEED_MLA", "TRITON_MLA")
BACKENDS = (*MLA_BACKENDS, "FLASHINFER", "FLASH_ATTN", "TRITON_ATTN")
_OPTIONS = {"attention": "--attention-backend", "mla_prefill": PREFILL, "moe": "--moe-backend"}
_FIRST_WITH_PREFILL = (0, 27)  # of the tested releases
_PREFILL_BACKENDS = ("FLASH_ATTN", "TRTLLM_RAGGED", "FLASHINFER", "TOKENSPEED_MLA")
# What selects each of the experts' backends, whose own names go on with the format.
_MOE_BACKENDS = {
    **{name.upper(): name for name in ("triton", "marlin", "humming", "emulation")},
    **{f"FLASHINFER_{x.upper()}": f"flashinfer_{x}" for x in ("trtllm", "cutlass", "cutedsl")},
    "TRITON_UNFUSED": "triton_unfused",
    "DEEPGEMM": "deep_gemm",
    "VLLM_CUTLASS": "cutlass",
}
_SAME_NAME = ("dtype", "kv_cache_dtype", "max_model_len", "max_num_batched_tokens", "max_num_seqs")
_PARALLEL_SIZES = {"tp_size": "tensor", "pp_size": "pipeline", "dp_size": "data"}
_WITHOUT_OWN_MODEL = ("mtp", "ngram", "ngram_gpu", "suffix")


class _Backend(NamedTuple):
    option: str  # a key of `_OPTIONS`
    name: str  # as vLLM calls it
    value: str | None  # of the option that selects it, if that is known


def serve_command(record: Record) -> list[str]:
    environment = record.environment
    words = ["vllm", "serve", "MODEL", *flags_for(environment, *_SAME_NAME)]
    if environment.get("block_size_given") is True:  # if not, it follows from the backend
        words += flags_for(environment, "block_size")
    if environment.get("quantized_online") is True:  # if not, it follows from the checkpoint
        words += flags_for(environment, "quantization")
    if environment.get("async_scheduling") is False:
        words.append("--no-async-scheduling")
    if isinstance(caching := environment.get("prefix_caching"), bool):
        words.append(f"--{'' if caching else 'no-'}enable-prefix-caching")
    words += flags_for(environment, "enforce_eager")
    parallel = section(environment, "parallel")
    for key, kind in _PARALLEL_SIZES.items():
        if type(size := parallel.get(key)) is int and size > 1:
            words += [f"--{kind}-parallel-size", str(size)]
    if parallel.get("expert_parallel") is True:
        words.append("--enable-expert-parallel")
    return words + _speculation(environment) + _pins(record)


def _speculation(environment: Mapping[str, Any]) -> list[str]:
    method, count = map(environment.get, ("speculative_method", "num_speculative_tokens"))
    if not isinstance(method, str) or type(count) is not int:
        return []
    model = {} if method in _WITHOUT_OWN_MODEL else {"model": "DRAFT_MODEL"}
    config = {"method": method[:40], "num_speculative_tokens": count} | model
    return ["--speculative-config", json.dumps(config)]


def _pins(record: Record) -> list[str]:
    """Give the backends that the server was given, and the one at fault, whoever chose it."""
    pins = {flag: record.environment.get(f"{key}_backend") for key, flag in _OPTIONS.items()}
    if type(given := record.environment.get("flash_attn_version")) is int:
        pins[FLASH_ATTN_VERSION] = str(given)
    if (backend := _backend_of(record)) and backend.value:
        flag = _OPTIONS[backend.option]
        # A value may say more than the backend's name, as flashinfer_trtllm_afp8 does.
        if not str(pins[flag]).startswith(backend.value):
            pins[flag] = backend.value
        if version := re.search(r"\(FA(\d)\)", record.origin.backend):
            pins[FLASH_ATTN_VERSION] = version[1]
    return [word for flag, x in pins.items() if isinstance(x, str) for word in (flag, x[:40])]


def _backend_of(record: Record) -> _Backend | None:
    """Find the option that chooses the origin's kernel. A draft model has options of its own."""
    origin, allowed = record.origin, section(record.environment, "alternatives")
    first, last = re.split("[ ,]", origin.backend)[0], origin.backend.rpartition(" ")[2]
    if origin.model != "target":
        return None
    if origin.kind == "moe":
        plain = last.removeprefix("BATCHED_")
        starts = [each for each in _MOE_BACKENDS if plain.startswith(each)]
        # The option is for every layer, and one of another format may refuse this layer's value.
        can_pin = starts and len(section(allowed, "moe")) < 2
        return _Backend("moe", last, _MOE_BACKENDS[max(starts, key=len)] if can_pin else None)
    if origin.kind == "attention.prefill" and first in _PREFILL_BACKENDS:
        is_there = release_of(record) >= _FIRST_WITH_PREFILL
        return _Backend("mla_prefill", first, first) if is_there else None
    if origin.kind in ("attention", "attention.prefill", "attention.decode", "attention.sparse"):
        is_known = first in (*BACKENDS, *section(allowed, "attention"))
        return _Backend("attention", first, first if is_known else None)
    return None


def alternatives(record: Record) -> Alternatives:
    environment, backend = record.environment, _backend_of(record)
    allowed = section(environment, "alternatives")
    others = section(allowed, backend.option).get(backend.name) if backend else None
    # An earlier record does not say. Its release and its stages rule out most of what can be.
    stages = section(environment, "parallel").get("pp_size", 1)
    can_contain = allowed.get("contain", release_of(record) == RELEASE and stages == 1)
    is_fp8 = environment.get("kv_cache_dtype") in ("fp8", "fp8_e4m3", "fp8_e5m2")
    # A backend that a flag chose may take only FP8.
    can_widen = environment.get("dtype") == "bfloat16" and not environment.get("attention_backend")
    wider_cache = is_fp8 and can_widen and kind_named(record.origin.kind).fills_cache
    return Alternatives(
        backend_option=_OPTIONS[backend.option] if backend else "",
        backends=[str(each) for each in others] if isinstance(others, list) else None,
        bfloat16="--dtype bfloat16" if allowed.get("bfloat16", True) else "",
        wider_cache="--kv-cache-dtype bfloat16" if wider_cache else "",
        no_graphs="--enforce-eager",
        can_contain=bool(can_contain),
    )
