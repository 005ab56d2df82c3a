"""What analysis and `nanprobe doctor` know of SGLang. This file does not import it."""

import contextlib
import os
import site
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from nanprobe.engines.profile import Check, Profile

_SIZES = {"tp_size": "tp-size", "pp_size": "pp-size", "dp_size": "dp-size", "ep_size": "ep-size"}
_WORDS = ("dtype", "kv_cache_dtype", "attention_backend")
_WRAPPERS = ("FLASHINFER_MLA_WRAPPER", "FLASHINFER_RAGGED", "FLASHINFER_WRAPPER")


def _serve_command(environment: Mapping[str, Any]) -> list[str]:
    words = ["python", "-m", "sglang.launch_server", "--model-path", "MODEL"]
    for key in _WORDS:
        if isinstance(value := environment.get(key), str) and value != "auto":
            words += [f"--{key.replace('_', '-')}", value[:40]]
    if isinstance(parallel := environment.get("parallel"), dict):
        for key, flag in _SIZES.items():
            if type(size := parallel.get(key)) is int and size > 1:
                words += [f"--{flag}", str(size)]
    if isinstance(method := environment.get("kt_method"), str):
        words += ["--kt-weight-path", "CPU_WEIGHTS", "--kt-method", method[:40]]
        if type(count := environment.get("kt_num_gpu_experts")) is int:
            words += ["--kt-num-gpu-experts", str(count)]
    return words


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
    serve_command=_serve_command,
    cache_advice=(
        "With the radix cache, every request that shares that prefix fails until it is evicted. "
        "To clear it, restart the server, or POST to /flush_cache while no request is running. "
        "Bad slots can also come back from a hierarchical cache, or from a prefill server."
    ),
    generated_id=r"(HEALTH_CHECK_|resp_)?[0-9a-f]{32}(_\d{1,5})?",
    checks=(_loading,),
)
