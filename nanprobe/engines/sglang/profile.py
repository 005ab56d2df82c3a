"""What analysis and `nanprobe doctor` know of SGLang. This file does not import it."""

import contextlib
import os
import site
from importlib import metadata
from pathlib import Path

from nanprobe.engines.profile import Check, Profile
from nanprobe.engines.sglang import flags

_WRAPPERS = ("FLASHINFER_MLA_WRAPPER", "FLASHINFER_RAGGED", "FLASHINFER_WRAPPER")


def _loading() -> Check:
    versions = {}
    for name in ("sglang", "sglang-kt"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if not versions:
        return Check("SGLang", "skipped", "it is not installed here")
    if version := versions.get("sglang-kt"):
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        if any(Path(each, "nanprobe.pth").is_file() for each in folders):
            return Check("SGLang", "ok", f"nanprobe.pth loads it into sglang-kt {version}")
        fix = "install nanprobe without -e or --target"
        return Check("SGLang", "failed", f"sglang-kt needs nanprobe.pth, which is missing; {fix}")
    if not metadata.entry_points(group="sglang.srt.plugins", name="nanprobe"):
        return Check("SGLang", "failed", "not registered; install nanprobe, do not just copy it")
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and "nanprobe" not in map(str.strip, allowed.split(",")):
        return Check("SGLang", "failed", f"SGLANG_PLUGINS={allowed!r} leaves nanprobe out; add it")
    return Check("SGLang", "ok", f"registered, beside SGLang {versions['sglang']}")


PROFILE = Profile(
    title="SGLang",
    packages=(
        *("sglang", "sglang-kt", "sglang-kernel", "kt-kernel"),
        *("flashinfer-python", "triton", "torch"),
    ),
    release=(1, 0),
    kernel_flags=dict.fromkeys(_WRAPPERS, "--attention-backend flashinfer"),
    serve_command=flags.serve_command,
    alternatives=flags.alternatives,
    cache_advice=(
        "With the radix cache, every request that shares that prefix fails until it is evicted. "
        "To clear it, restart the server, or POST to /flush_cache while no request is running. "
        "Bad slots can also come back from a hierarchical cache, or from a prefill server."
    ),
    generated_id=r"(HEALTH_CHECK_|resp_)?[0-9a-f]{32}(_\d{1,5})?",
    checks=(_loading,),
)
