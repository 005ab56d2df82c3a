"""Imports a module whose names the rig is about to replace."""

from importlib import import_module
from typing import Any

from vllm.platforms import current_platform


class _CudaPlatform:
    """The platform as a module must see it to follow its CUDA branch."""

    def is_cuda(self) -> bool:
        return True

    def is_cuda_alike(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(current_platform, name)


def patchable(name: str, as_cuda: bool = False) -> Any:
    module: Any = import_module(name)
    if as_cuda and not current_platform.is_cuda():
        module.current_platform = _CudaPlatform()
    return module
