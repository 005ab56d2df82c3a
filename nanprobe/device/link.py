"""Every transfer from the device to the host. The serving thread never waits on one."""

import threading
from typing import Any

import torch

from nanprobe.device import gate

_CHUNK_BYTES = 4 << 20


class WeightsChangedError(Exception):
    """The weights to be read are no longer those that the faulty step used."""


class HostLink:
    """Owns the pinned memory and the side streams, all made before serving starts."""

    def __init__(self, device: torch.device) -> None:
        gate.watch_captures()
        self.device = device
        self.epoch = 0
        self._epoch_lock = threading.Lock()
        # torch.cpu has do-nothing streams and events, so the same lines run on either device.
        self._module: Any = torch.get_device_module(device)
        self._staging = self.host_buffer(_CHUNK_BYTES, torch.uint8)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            # Two, so that a drain never waits for a step that is still running.
            self._stream, self._sending = self._module.Stream(), self._module.Stream()
        self._fetched = self._module.Event()

    def host_buffer(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(
                size, dtype=dtype, device="cpu", pin_memory=self.device.type != "cpu"
            )

    def device_buffer(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(size, dtype=dtype, device=self.device)

    def new_event(self) -> Any:
        return self._module.Event()

    def hold(self, source: torch.Tensor, slot: torch.Tensor) -> None:
        """Queue a copy within the device, behind the kernels so far. For the serving thread."""
        slot.copy_(source, non_blocking=True)

    def send(self, slot: torch.Tensor, target: torch.Tensor, event: Any) -> None:
        """Queue a slot's copy to the host, which `event` ends. For the serving thread.

        It has its own stream, since the next step would wait for the bus, which a drain may hold.
        """
        event.record(self._module.current_stream(self.device))
        event.wait(self._sending)
        with self._module.stream(self._sending):
            target.copy_(slot, non_blocking=True)
        event.record(self._sending)

    def advance_epoch(self) -> None:
        """Call before weights are unmapped or rewritten. Waits for at most one chunk's copy."""
        with self._epoch_lock:
            self.epoch += 1

    def adopt_thread(self) -> None:
        """Point a new thread at our device, or it would open a CUDA context on GPU 0."""
        with gate.device_access():
            self._module.set_device(self.device)

    def has_arrived(self, event: Any) -> bool:
        with gate.device_access():
            return bool(event.query())

    def read(self, source: torch.Tensor, epoch: int | None = None) -> torch.Tensor:
        """Copy flat bytes to the host. With `epoch`, give up if the weights change meanwhile."""
        result = torch.empty(len(source), dtype=torch.uint8, device="cpu")
        for start in range(0, len(source), _CHUNK_BYTES):
            chunk = source[start : start + _CHUNK_BYTES]
            staged = self._staging[: len(chunk)]
            with gate.device_access(), self._epoch_lock:
                if epoch not in (None, self.epoch):
                    raise WeightsChangedError
                self._fetch(chunk, staged)
            result[start : start + len(chunk)] = staged
        return result

    def _fetch(self, chunk: torch.Tensor, staged: torch.Tensor) -> None:
        with self._module.stream(self._stream):
            staged.copy_(chunk, non_blocking=True)
            self._fetched.record(self._stream)
        # A blocking copy would trip torch's sync debug mode, which is global to the process.
        self._fetched.synchronize()
