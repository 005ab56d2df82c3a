"""The plan of an SGLang rank's sites, with the parts of the runner that each seam needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nanprobe.device.page_index import PageIndex
from nanprobe.engines.common.classes import is_a
from nanprobe.engines.common.plan import SitePlan
from nanprobe.engines.sglang.profile import PROFILE
from nanprobe.settings import Settings

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_MOST_REQUESTS = 4096  # SGLang's own limit, unless the operator sets another
_INDEX_SHARE = 32  # the list of a step's pages goes into the arena, and takes this part of it


class Plan(SitePlan):
    def __init__(self, runner: ModelRunner, settings: Settings) -> None:
        super().__init__(PROFILE.title, settings.level)
        self.runner, self.settings, self.arguments = runner, settings, arguments_of(runner)
        self.model: nn.Module = runner.model
        self.device, self.parallel = device_of(runner), parallel_of(runner)
        requests = max(self.arguments.get("max_running_requests") or 0, _MOST_REQUESTS)
        pages = settings.arena_size // _INDEX_SHARE // 4
        self.index = PageIndex(self.device, settings.kernels, requests, pages)
        self.index.page_size = self.arguments.get("page_size") or 1
        self.branches = Branches(self.device)
        self.reserve: Tensor | None = None  # for what steps allocate. It is freed before they start
        # The methods that move experts while the server runs, each with its object.
        self.expert_movers: list[tuple[object, str]] = [(runner.expert_location_updater, "update")]

    @property
    def most_tokens(self) -> int:
        """That a step's prefills may have."""
        chunk = self.arguments.get("chunked_prefill_size") or 0
        return int(chunk if chunk > 0 else self.arguments["max_prefill_tokens"])

    def decoder_layers(self) -> Iterator[tuple[str, nn.Module]]:
        """Find the members of the outermost lists that have a KV cache. A vision tower has none."""
        inside: set[nn.Module] = set()
        for path, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and module not in inside:
                parts = set(module.modules())
                if any(is_a(each, "RadixAttention", "RadixLinearAttention") for each in parts):
                    inside |= parts
                    yield from ((f"{path}.{at}", each) for at, each in module.named_children())


class Branches:
    """Orders the probes of an MoE block, whose shared and routed experts may run on two streams."""

    def __init__(self, device: torch.device) -> None:
        self._streams: Any = torch.get_device_module(device)
        self._is_open = False
        self._latest: Any = None  # the stream of this block's latest probe
        self._originals: dict[int, Tensor] = {}

    def enter(self, *_: Any, **__: Any) -> None:
        self._is_open = True

    def leave(self) -> None:
        self._is_open, self._latest = False, None
        self._originals.clear()

    def await_turn(self) -> None:
        """Call it before a probe, since two must never run at once. The block joins them next."""
        if self._is_open:
            stream = self._streams.current_stream()
            if self._latest is not None and self._latest != stream:
                stream.wait_stream(self._latest)
            self._latest = stream

    def preserve(self, tensor: Tensor) -> Tensor:
        """Copy a tensor that a kernel is about to overwrite."""
        copy = tensor.clone()
        if self._is_open:
            self._originals[tensor.data_ptr()] = copy
        return copy

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(tensor.data_ptr(), tensor)


def arguments_of(runner: ModelRunner) -> dict[str, Any]:
    """Give the server's flags, with the values that SGLang has worked out for them."""
    given = runner.server_args
    return given.resolved_dict() if hasattr(given, "resolved_dict") else dict(vars(given))


def parallel_of(runner: ModelRunner) -> Any:
    """Find what has this rank's `tp_group`, `pp_group` and `dp_rank`."""
    if hasattr(runner, "tp_group"):  # as in the fork
        return runner
    from sglang.srt.runtime_context import get_parallel

    return get_parallel()


def device_of(runner: ModelRunner) -> torch.device:
    return torch.empty(0, device=runner.device).device
