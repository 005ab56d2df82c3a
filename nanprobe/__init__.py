"""A flight recorder for NaN and Inf in LLM serving.

The names in `__all__` are the public Python interface. Every submodule is private.
"""

# vLLM imports this in each of its processes, also when tracing is off. So torch waits until asked.
import os
from typing import TYPE_CHECKING

from nanprobe.errors import NanprobeError

if TYPE_CHECKING:
    import torch

    from nanprobe.api.operands import Incident, Operand, open_incident
    from nanprobe.api.records import HitRequests, ListedIncident, hit_requests, list_incidents
    from nanprobe.api.replay import Replay, replay_incident
    from nanprobe.engines.pytorch.attach import Attachment

__all__ = [
    "HitRequests",
    "Incident",
    "ListedIncident",
    "NanprobeError",
    "Operand",
    "Replay",
    "attach",
    "hit_requests",
    "list_incidents",
    "open_incident",
    "replay_incident",
]
__version__ = "0.1.0"


def attach(
    model: "torch.nn.Module",
    directory: str | os.PathLike[str] | None = None,
    level: str | None = None,
) -> "Attachment":
    """Trace a model until the `with` block ends. One top-level forward is one step.

    `directory` and `level` default to the settings `dir` and `level`, so to `standard` unless the
    environment says otherwise. Raises `NanprobeError` if a setting is wrong.
    """
    from nanprobe.engines.pytorch.attach import Attachment

    return Attachment(model, directory, level)


if not TYPE_CHECKING:  # a checker would take any name for an attribute

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'nanprobe' has no attribute {name!r}")
        from importlib import import_module

        # In this order, so that torch is imported only for a name that needs it.
        modules = (import_module(f"nanprobe.api.{x}") for x in ("records", "operands", "replay"))
        return next(getattr(module, name) for module in modules if name in vars(module))
