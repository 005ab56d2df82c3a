"""A sleep mode that really takes the weights and the KV cache away."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend

# A NaN in every floating-point format that vLLM stores.
_UNMAPPED = 0xFF


class ScribblingSleep(SleepModeBackend):
    """On a GPU, reading sleeping memory is a crash. Here it gives NaN.

    Memory that was not backed up comes back as zeros, as fresh pages do.
    """

    def __init__(self, model_runner: Any) -> None:
        self._runner = model_runner
        self._buffer_names: set[str] = set()
        self._asleep: dict[str, list[tuple[Tensor, Tensor | None]]] = {}

    def note_loaded_buffers(self) -> None:
        """A buffer that a plugin adds after loading is outside the pool, and so stays awake."""
        self._buffer_names = {name for name, _ in self._runner.get_model().named_buffers()}

    def suspend(self, discardable: Collection[int] = ()) -> None:
        self._take("weights", lost=discardable)
        self.discard(("kv_cache",))

    def discard(self, tags: tuple[str, ...]) -> None:
        for tag in tags:
            self._take(tag, lost={memory.data_ptr() for memory in self._pool(tag)})

    @torch.inference_mode()
    def resume(self, tags: list[str] | None = None) -> None:
        for tag in list(self._asleep) if tags is None else tags:
            for memory, backup in self._asleep.pop(tag, []):
                if backup is None:
                    memory.zero_()
                else:
                    memory.copy_(backup)

    @torch.inference_mode()
    def _take(self, tag: str, lost: Collection[int]) -> None:
        if tag in self._asleep:
            return
        pool = self._pool(tag)
        self._asleep[tag] = [
            (memory, None if memory.data_ptr() in lost else memory.clone()) for memory in pool
        ]
        for memory in pool:
            memory.fill_(_UNMAPPED)

    def _pool(self, tag: str) -> list[Tensor]:
        if tag == "kv_cache":
            # The worker unmaps an extensible cache itself.
            is_extensible = getattr(self._runner, "extensible_kv_cache", None) is not None
            return [] if is_extensible else _storages(self._runner.kv_caches)
        model = self._runner.get_model()
        buffers = [buffer for name, buffer in model.named_buffers() if name in self._buffer_names]
        return _storages([*model.parameters(), *buffers])


def _storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The distinct allocations under `tensors`, as bytes."""
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
    return [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]
