"""`nanprobe.attach`: traces any torch model."""

import itertools
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from nanprobe import settings as settings_module
from nanprobe.device import gate, layout
from nanprobe.device.link import HostLink
from nanprobe.engines.pytorch.hooks import ModuleHooks
from nanprobe.errors import log_failure
from nanprobe.tracer.identity import Identity, describe_environment
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer

_ROWS = 16_384  # beyond this many, every request of a bad step counts as affected
_WAIT_SECONDS = 60.0


class Attachment:
    """A traced model. Use it as a context manager, or call `close`."""

    def __init__(
        self, model: nn.Module, directory: str | os.PathLike[str] | None, level: str | None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"attach needs a torch.nn.Module, not {type(model).__name__}")
        settings = settings_module.load(dir=directory, level=level)
        model = getattr(model, "_orig_mod", model)  # from under torch.compile
        held = itertools.chain(model.parameters(), model.buffers())
        device = next((each.device for each in held if not each.is_meta), torch.device("cpu"))
        environment = describe_environment(device) | {"engine": "torch", "level": settings.level}
        environment["architecture"] = type(model).__name__
        self._directory = settings.dir
        self._hooks = ModuleHooks(model, settings.level, device)
        rows, sites = [_ROWS, *[1] * (layout.SPACES - 1)], self._hooks.sites
        self._tracer: Tracer | None = Tracer(
            settings, HostLink(device), sites, rows, Identity(environment)
        )
        self._tracer.background.is_ready = True
        self._incidents: list[Path] = []
        self._model, self._depth = model, 0
        self._hooks.install()
        # `generate` calls an encoder directly, so a child that is called alone is a step too.
        begin, end = torch.compiler.disable(self._begin), torch.compiler.disable(self._end)
        self._handles = []
        for module in (model, *model.children()):
            self._handles.append(module.register_forward_pre_hook(begin, with_kwargs=True))
            self._handles.append(module.register_forward_hook(end, always_call=True))

    @property
    def directory(self) -> Path:
        """The folder that incidents are written to."""
        return self._directory

    @property
    def incidents(self) -> list[Path]:
        """The incidents' folders, oldest first. Waits for any that is being written."""
        if self._tracer:
            self._tracer.flush(_WAIT_SECONDS)
            self._incidents = self._tracer.incidents
        return list(self._incidents)

    def close(self) -> None:
        """Write what is pending, and remove every hook."""
        self._hooks.remove()
        while self._handles:
            self._handles.pop().remove()
        if tracer := self._tracer:
            self._tracer = None
            tracer.close(_WAIT_SECONDS, leaves_heartbeat=False)
            self._incidents = tracer.incidents

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Ctrl-C skips the closing hooks, so the count starts afresh at the top.
        self._depth = 1 if module is self._model else self._depth + 1
        if self._depth > 1 or not self._tracer:
            return
        try:
            if gate.is_capturing():
                self._tracer.coverage.add_gap("a CUDA graph", "attach does not follow its replays")
                return
            self._hooks.end_step()
            self._tracer.begin(_batch(args, kwargs))
            self._hooks.is_active = True
        except Exception:
            log_failure("starting a step")

    def _end(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth or not self._tracer or not self._hooks.is_active:
            return
        self._hooks.end_step()
        try:
            while self._hooks.elsewhere:
                reason = "it is not on the device that the model was on when attached"
                self._tracer.coverage.add_gap(self._hooks.elsewhere.pop(), reason)
            self._tracer.end()
            # An optimiser is about to change the weights that a bad step would need read.
            self._tracer.catch_up(_WAIT_SECONDS, for_device=torch.is_grad_enabled())
        except Exception:
            log_failure("ending a step")


def _batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepBatch:
    """Describe a call as a batch. The first tensor's axis 0 counts requests, and axis 1 tokens."""
    named = (kwargs.get(name) for name in ("input_ids", "inputs_embeds", "decoder_input_ids"))
    candidates = itertools.chain(named, args, kwargs.values())
    tensors = (each for each in candidates if isinstance(each, torch.Tensor) and not each.is_nested)
    first = next(tensors, None)
    count, length = 1, 1
    if first is not None and first.dim() > 1:
        has_tokens = first.dim() == (3 if first.is_floating_point() else 2)
        count, length = first.shape[0], first.shape[1] if has_tokens else 1
    caches = (each for each in kwargs.values() if hasattr(each, "get_seq_length"))
    cached = next((cache.get_seq_length() for cache in caches), 0)
    cached = cached if isinstance(cached, int) else 0  # a static cache keeps it on the device
    return StepBatch(
        request_ids=[str(place) for place in range(count)],
        query_lens=np.full(count, length),
        kv_lens=np.full(count, cached + length),
        prefilling=np.full(count, length > 1 or not cached),
        padded_tokens=count * length,
        row_starts=None,
    )
