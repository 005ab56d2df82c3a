"""Placeholders for streams and events. 0.18 and 0.20 ship none, and 0.27 too few for V1."""

from typing import Any

import torch

from rig.inside.cpu_platform import DEVICE_MEMORY


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Finished:
    """An event or a stream. Work on the CPU is done by the time that it is enqueued."""

    device = torch.device("cpu")
    __init__ = record = wait = synchronize = wait_stream = wait_event = _nothing
    __enter__ = __exit__ = _nothing

    def query(self) -> bool:
        return True


def install() -> None:
    patched: Any = torch
    cuda, accelerator = patched.cuda, patched.accelerator
    patched.Event = cuda.Event = cuda.Stream = cuda.current_stream = cuda.stream = _Finished
    accelerator.synchronize = accelerator.empty_cache = _nothing
    cuda.mem_get_info = lambda *_: (DEVICE_MEMORY, DEVICE_MEMORY)
