"""The ways of watching the stack that are compared."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench import sites
from bench.gpu.graphs import graphed, holding
from nanprobe.device import layout
from nanprobe.device.ledger import Buffers, read_hits, site_words
from nanprobe.device.link import HostLink
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from bench.gpu.stack import Stack


def allocate(
    device: torch.device, watched: Sequence[Site], rows: int, arena_bytes: int = 1 << 20
) -> Buffers:
    buffers = Buffers(device, "auto", len(watched), [rows] * layout.SPACES, arena_bytes)
    for index, site in enumerate(watched):
        site.bind(index, buffers)
    return buffers


class Watcher:
    """Watches nothing. Places count each layer's attention and MoE, and then what follows them."""

    def see(self, place: int, tensors: Mapping[str, Tensor]) -> None:
        pass

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return graphed(forward)

    def step(self, replay: Callable[[], None]) -> None:
        replay()

    def check(self) -> None:
        """Raises if the steps were not the healthy, fully watched ones that were to be timed."""


class Flags(Watcher):
    """The obvious way: a flag for each layer's two outputs. It keeps no operand."""

    def __init__(self, stack: "Stack") -> None:
        self._flags = torch.zeros(2 * stack.shapes.layers, dtype=torch.bool, device=stack.device)

    def see(self, place: int, tensors: Mapping[str, Tensor]) -> None:
        if place < len(self._flags):
            torch.all(tensors["output"].isfinite(), out=self._flags[place])

    def check(self) -> None:
        if not self._flags.all():
            raise RuntimeError("the stack's own values are not finite")


class Probes(Watcher):
    """What the plugin puts on the device in a step. A real prefill also probes its cache write."""

    def __init__(
        self, stack: "Stack", level: str, tokens: int, *, is_prefill: bool, holds: bool = False
    ) -> None:
        self._holds = holds
        attention, layers = sites.prefill if is_prefill else sites.decode, stack.shapes.layers
        every = [make(layer) for layer in range(layers) for make in (attention, sites.moe)]
        every += [sites.hidden_states(), *map(sites.logits, ("logits", "processed", "filtered"))]
        self._sites = dict(list(enumerate(every))[2 * layers * (level == "light") :])
        self._buffers = allocate(stack.device, list(self._sites.values()), tokens)
        self._link, self._live = HostLink(stack.device), [tokens] * layout.SPACES
        self._page = self._link.host_buffer(len(self._buffers.ledger), torch.int64)
        self._slot, self._event = self._buffers.ledger.clone(), self._link.new_event()

    def see(self, place: int, tensors: Mapping[str, Tensor]) -> None:
        if site := self._sites.get(place):
            site.probe(tensors)

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return holding(forward, self._buffers) if self._holds else graphed(forward)

    def step(self, replay: Callable[[], None]) -> None:
        self._buffers.begin(1, 1, self._live)
        replay()
        self._link.hold(self._buffers.ledger, self._slot)
        self._link.send(self._slot, self._page, self._event)

    def check(self) -> None:
        page = self._page.numpy()
        if read_hits(page) or not site_words(page, len(self._sites))[:, layout.SITE_PEAK].all():
            raise RuntimeError("a probe had a hit, or scanned nothing")
