"""What analysis and `nanprobe doctor` know of vLLM. This file does not import it."""

import os
import re
from importlib import metadata

from nanprobe.engines.profile import ID_PREFIXES, Check, Profile
from nanprobe.engines.vllm import flags

_PREFIX = "|".join(ID_PREFIXES)
_WITH_PART = rf"((?:{_PREFIX}).+?)(?:-prompt-\d+-chunk)?[-_]\d{{1,5}}"
_FLASH_ATTN = f"{flags.PREFILL} FLASH_ATTN {flags.FLASH_ATTN_VERSION}"


def _request_names(engine_id: str) -> set[str]:
    """Take off a random suffix, a choice's number if n > 1, and a prompt's or a turn's number.

    A caller's own id may look as if it had any of these, so each stage is kept.
    """
    names = [engine_id]
    for added in (r"(.+)-[0-9a-f]{8}", r"\d{1,5}_(.+)", _WITH_PART):
        if found := re.fullmatch(added, names[-1], re.DOTALL):
            names.append(found[1])
    return set(names)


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
    release=flags.RELEASE,
    kernel_flags={
        **{f"FA{version}": f"{_FLASH_ATTN} {version}" for version in (2, 3, 4)},
        **{name: f"--attention-backend {name}" for name in flags.BACKENDS},
        "TRTLLM_RAGGED": f"{flags.PREFILL} TRTLLM_RAGGED",
    },
    serve_command=flags.serve_command,
    alternatives=flags.alternatives,
    cache_advice=(
        "With prefix caching, every request that shares those blocks fails until they are evicted. "
        "To clear them, restart the server, or POST to "
        "/reset_prefix_cache?reset_running_requests=true&reset_external=true, which exists only "
        "with VLLM_SERVER_DEV_MODE=1, and forgets the blocks without zeroing them. Bad blocks can "
        "also arrive through a KV connector."
    ),
    # A choice's number; an API's prefix and 64 or 128 random bits, or a counter; a part; a suffix.
    generated_id=(
        rf"(\d{{1,5}}_)?(({_PREFIX}|pool-)([0-9a-f]{{16}}){{1,2}}|\d{{1,9}})"
        r"([-_]\d{1,5})?(-[0-9a-f]{8})?"
    ),
    request_names=_request_names,
    dates_replies_at_start=True,
    checks=(_registration, _allow_list),
)
