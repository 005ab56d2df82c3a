"""What analysis and `nanprobe doctor` know of vLLM. This file does not import it."""

import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from nanprobe.engines.profile import Check, Profile

_PARALLEL_SIZES = {"tp_size": "tensor", "pp_size": "pipeline", "dp_size": "data"}
_PREFILL = "--attention-config.mla_prefill_backend"
_FLASH_ATTN = f"{_PREFILL} FLASH_ATTN --attention-config.flash_attn_version"
_MLA_BACKENDS = ("FLASHINFER_MLA", "FLASH_ATTN_MLA", "FLASHMLA", "TOKENSPEED_MLA", "TRITON_MLA")
_BACKENDS = (*_MLA_BACKENDS, "FLASHINFER", "FLASH_ATTN", "TRITON_ATTN")


def _serve_command(environment: Mapping[str, Any]) -> list[str]:
    words = ["vllm", "serve", "MODEL"]
    for key in ("dtype", "kv_cache_dtype"):
        if isinstance(value := environment.get(key), str) and value != "auto":
            words += [f"--{key.replace('_', '-')}", value[:40]]
    if isinstance(parallel := environment.get("parallel"), dict):
        for key, kind in _PARALLEL_SIZES.items():
            if type(size := parallel.get(key)) is int and size > 1:
                words += [f"--{kind}-parallel-size", str(size)]
        if parallel.get("expert_parallel") is True:
            words.append("--enable-expert-parallel")
    return words


def _registration() -> Check:
    if not metadata.entry_points(group="vllm.general_plugins", name="nanprobe"):
        return Check("plugin", "failed", "not registered; install nanprobe, do not just copy it")
    try:
        return Check("plugin", "ok", f"registered, beside vLLM {metadata.version('vllm')}")
    except metadata.PackageNotFoundError:
        return Check("plugin", "ok", "registered; vLLM is not installed here")


def _allow_list() -> Check:
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is None:
        return Check("VLLM_PLUGINS", "ok", "not set, so vLLM loads every plugin")
    if "nanprobe" in allowed.split(","):  # vLLM does not strip spaces either
        return Check("VLLM_PLUGINS", "ok", "names nanprobe")
    return Check("VLLM_PLUGINS", "failed", f"{allowed!r} leaves nanprobe out; add it, or unset it")


PROFILE = Profile(
    title="vLLM",
    packages=("vllm", "flashinfer-python", "humming-kernels", "tokenspeed-mla", "triton", "torch"),
    release=(0, 35),
    kernel_flags={
        **{f"FA{version}": f"{_FLASH_ATTN} {version}" for version in (2, 3, 4)},
        **{name: f"--attention-backend {name}" for name in _BACKENDS},
        "TRTLLM_RAGGED": f"{_PREFILL} TRTLLM_RAGGED",
    },
    serve_command=_serve_command,
    cache_advice=(
        "With prefix caching, every request that shares those blocks fails until they are evicted. "
        "To clear them, restart the server, or POST to "
        "/reset_prefix_cache?reset_running_requests=true&reset_external=true, which exists only "
        "with VLLM_SERVER_DEV_MODE=1, and forgets the blocks without zeroing them. Bad blocks can "
        "also arrive through a KV connector. With NANPROBE_CONTAIN=retry, nanprobe clears this "
        "server's itself."
    ),
    # A choice's number; an API's prefix and 64 or 128 random bits, or a counter; a part; a suffix.
    generated_id=(
        r"(\d{1,5}_)?(((chat)?cmpl-|resp_|embd-|pool-)([0-9a-f]{16}){1,2}|\d{1,9})"
        r"([-_]\d{1,5})?(-[0-9a-f]{8})?"
    ),
    checks=(_registration, _allow_list),
)
