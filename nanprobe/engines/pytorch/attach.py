"""`nanprobe.attach`: traces any torch model."""

import itertools
import os
import shlex
from pathlib import Path
from typing import Self

import torch
from torch import nn

from nanprobe import settings as settings_module
from nanprobe.device import layout
from nanprobe.device.link import HostLink
from nanprobe.engines.pytorch.hooks import WAIT_SECONDS, Hooks
from nanprobe.engines.pytorch.plan import plan
from nanprobe.engines.pytorch.probes import Probes
from nanprobe.errors import NanprobeError, log
from nanprobe.operations.summary import summarize
from nanprobe.tracer.identity import Identity, describe_environment
from nanprobe.tracer.tracer import Tracer

_ROWS = 16_384  # beyond this many, every sample of a bad compiled step counts as affected


class Attachment:
    """A traced model. Use it as a context manager, or call `close`."""

    def __init__(
        self, model: nn.Module, directory: str | os.PathLike[str] | None, level: str | None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"attach needs a torch.nn.Module, not {type(model).__name__}")
        if isinstance(model, torch.jit.ScriptModule):
            raise NanprobeError(
                "A TorchScript module takes no hooks. Attach to the module that it was made from, "
                "or to torch.nn.Sequential(model) to scan only its result."
            )
        settings = settings_module.load(dir=directory, level=level)
        model = getattr(model, "_orig_mod", model)  # from under torch.compile
        held = itertools.chain(model.parameters(), model.buffers())
        device = next((each.device for each in held if not each.is_meta), torch.device("cpu"))
        environment = describe_environment(device) | {"engine": "torch", "level": settings.level}
        environment["architecture"] = type(model).__name__
        self._directory = settings.dir
        watched = plan(model, settings.level)
        probes = Probes(watched, settings.level, device)
        rows, link = [_ROWS, *[1] * (layout.SPACES - 1)], HostLink(device)
        tracer = Tracer(settings, link, probes.sites, rows, Identity(environment))
        tracer.background.is_ready = True
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                tracer.coverage.add_gap(path, "it is TorchScript, which takes no hooks")
        self._tracer: Tracer | None = tracer
        self._incidents: list[Path] = []
        self._hooks = Hooks(watched, probes, tracer, settings)

    @property
    def directory(self) -> Path:
        """The folder that incidents are written to."""
        return self._directory

    @property
    def incidents(self) -> list[Path]:
        """The incidents' folders, oldest first. Waits for any that is being written."""
        if self._tracer and not self._hooks.is_in_forked_child:
            self._tracer.flush(WAIT_SECONDS)
            self._incidents = self._tracer.incidents
        return list(self._incidents)

    def close(self) -> None:
        """Write what is pending, and remove every hook."""
        self._hooks.remove()
        tracer, self._tracer = self._tracer, None
        if tracer and not self._hooks.is_in_forked_child:
            tracer.close(WAIT_SECONDS, leaves_heartbeat=False)
            self._incidents = tracer.incidents
            if not self._hooks.has_seen_a_forward:
                log.warning(
                    "nanprobe: no forward was seen, so nothing was watched. Call model(x), since "
                    "model.forward(x) and copies of the model run no hook."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        tracer = self._tracer
        self.close()
        # Such as multinomial's complaint about NaN, which says nothing of where that came from.
        if tracer and isinstance(error := raised[1], Exception):
            for folder, record in tracer.faults()[:1]:
                error.add_note(
                    f"nanprobe: before this, in forward {record.step}: {summarize(record)} "
                    f"Next: nanprobe show {shlex.quote(str(folder))}"
                )
