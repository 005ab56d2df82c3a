"""The environment variables of an engine on the rig, and the switch that reads them."""

import contextlib
import ctypes
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from rig.gpus import GPUS, Gpu
from rig.libcuda import build_stub

FOLDER = "RIG_FOLDER"
LIBCUDA = "RIG_LIBCUDA"
FAKE_REQUESTS = "RIG_FAKE_REQUESTS"
BUILD = "RIG_BUILD"
GPU = "RIG_GPU"
COVERAGE = "RIG_COVERAGE"
WARM = "RIG_WARM"  # if set, engines are forked from a parent that outlives us by so many seconds

_FIXED = {
    # The runner's and the sampler's own Triton kernels run, in the interpreter.
    "TRITON_INTERPRET": "1",
    # vLLM turns Triton off when it finds no driver, unless devices were hidden on purpose.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "NO_COLOR": "1",
    # A pool of compile workers takes longer to start than these few kernels take to build.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def platform_plugin() -> str | None:
    """vLLM's entry point. Outside an engine that the rig launched, the rig does nothing."""
    if not os.environ.get(FOLDER):
        return None
    # vLLM's C extensions link against the driver, and its CUDA platform imports them.
    ctypes.CDLL(os.environ[LIBCUDA])
    if not find_spec("vllm.utils.vmm_driver"):
        return "rig.inside.older.platform.OlderPlatform"
    os.environ.update(gpu().flashinfer_variables())
    return "rig.inside.platform.RigPlatform"


def gpu() -> Gpu:
    """The GPU that this engine passes for."""
    return GPUS[os.environ[GPU]]


def child_environment(
    folder: Path, cache: Path | None, overrides: Mapping[str, str]
) -> dict[str, str]:
    """The whole environment of an engine whose files are in `folder`."""
    build = Path(os.environ.get(BUILD) or Path(__file__).parents[2] / "build" / "rig").resolve()
    inherited = {name: value for name, value in os.environ.items() if _is_inherited(name)}
    cache = (cache or folder / "cache").resolve()
    _share_model_infos(cache, build)
    own = {
        FOLDER: str(folder),
        LIBCUDA: str(build_stub(build)),
        "VLLM_CACHE_ROOT": str(cache),
        # Inductor keys its files by their content, so all engines can share them.
        "TORCHINDUCTOR_CACHE_DIR": str(build / "inductor"),
    }
    if COVERAGE in os.environ:  # in the engines alone, so that no test's direct call counts
        own["COVERAGE_PROCESS_START"] = os.environ[COVERAGE]
    return {**inherited, **_FIXED, **own, **overrides}


def _share_model_infos(cache: Path, build: Path) -> None:
    """With an empty cache, vLLM starts a second Python just to inspect the model's class."""
    shared = build / "modelinfos"
    shared.mkdir(parents=True, exist_ok=True)
    cache.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (cache / shared.name).symlink_to(shared)


def _is_inherited(name: str) -> bool:
    return not (
        name.startswith("NANPROBE")
        or name.lower().endswith("_proxy")
        # Without cached bytecode, every start compiles vLLM's and torch's source again.
        or name == "PYTHONDONTWRITEBYTECODE"
    )
