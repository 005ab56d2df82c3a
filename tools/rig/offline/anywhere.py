"""What a command needs of the rig when there is no engine around it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rig.faults import Fault, FaultFolder
from rig.leaves.injection import Injector, Step

_MEMORY = 8 << 30
# With no scheduler to ask, every row is live, and every sequence is long enough.
_STEP = Step(served=True, real_tokens=sys.maxsize, longest_sequence=sys.maxsize)


class _Anywhere(FaultFolder):
    def plan(self) -> tuple[str, list[Fault]]:
        name, faults = super().plan()
        anywhere = {"layer": None, "rank": None, "dp_rank": None, "draft": None}
        return name, [replace(fault, **anywhere) for fault in faults]  # type: ignore[arg-type]


def injector(folder: Path) -> Injector:
    return Injector(_Anywhere(folder), 0, 0, lambda: _STEP)


def pass_for_a_gpu() -> None:
    accelerator: Any = torch.accelerator
    device: Any = torch.cpu
    accelerator.current_accelerator = lambda check_available=False: torch.device("cpu")
    accelerator.current_device_index = lambda: "cpu"
    device.mem_get_info = lambda: (_MEMORY, _MEMORY)
    device.empty_cache = lambda: None
