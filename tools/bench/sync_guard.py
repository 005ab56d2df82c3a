"""Records each read of a tensor's value that nanprobe's code makes on this thread."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import nanprobe

_READS = {"item", "tolist", "numpy", "nonzero", "cpu", "equal", "unique", "masked_select"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "__repr__", "__format__"}
_TORCH = str(Path(torch.__file__).parent)


class SyncGuard(TorchFunctionMode):
    """It does not look inside an op, which on a GPU is a kernel."""

    def __init__(self, package: str = str(Path(nanprobe.__file__).parent)) -> None:
        super().__init__()
        self.package, self.calls = package, 0
        self.syncs: list[str] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(self.package):
            self.calls += 1
            name = getattr(function, "__name__", "")
            if name in _READS or (name in ("copy_", "to") and not kwargs.get("non_blocking")):
                self.syncs.append(f"{name} at {frame.f_code.co_filename}:{frame.f_lineno}")
        return function(*args, **kwargs)
