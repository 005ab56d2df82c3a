"""A decode step of kernels that only read memory, and the ways to put probes between them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench import sites
from bench.designs import kernels
from bench.gpu.watchers import allocate
from bench.sites import SCANNED, Shapes
from nanprobe.device import layout

_KERNELS_BEFORE_A_SITE, _TILES = 6, 3

Operands = dict[str, Tensor]


@dataclass(frozen=True)
class Sizes:
    """By default a step reads 732 times 26 MB, which should take about 8 ms on an H100."""

    shapes: Shapes = field(default_factory=Shapes)
    batches: tuple[int, ...] = (1, 32, 256)
    programs: int = 528
    weights: int = 40  # read in turn, so that none is still in the L2 cache
    seconds: float = 12  # for each batch, with each kind of neighbour


class Step:
    """The methods from `untraced` to `forked` are the designs' forwards."""

    def __init__(self, device: torch.device, sizes: Sizes, batch: int, overlaps: bool) -> None:
        self._device, self._sizes, self._batch, self._overlaps = device, sizes, batch, overlaps
        layers = range(sizes.shapes.layers)
        self._sites = [make(layer) for layer in layers for make in (sites.decode, sites.moe)]
        self.logits = sites.logits()
        self.buffers = allocate(device, [*self._sites, self.logits], batch)
        words = sizes.programs * _TILES * kernels.TILE.value
        weights = torch.zeros(sizes.weights, words, dtype=torch.int32, device=device)
        self._weights = itertools.cycle(weights)
        self.healthy, self.spoilt = (
            [
                each
                for _ in layers
                for each in sites.decode_operands(sizes.shapes, batch, self._ones)
            ]
            for _ in range(2)
        )
        for operands in self.spoilt:
            for name in operands.keys() & SCANNED:
                operands[name][batch // 2] = math.nan
        self._streams: Any = torch.get_device_module(device)
        self._side = self._streams.Stream()

    def begin(self, ticket: int = 0) -> None:
        """Generation 0 arms nothing, so no hit is copied."""
        self.buffers.begin(1, 0, [self._batch] * layout.SPACES, ticket=ticket)

    def untraced(self) -> None:
        self._forward(self.healthy, lambda _: None)

    def empty_kernels(self) -> None:
        self._forward(self.healthy, lambda _: kernels.empty[(1,)](self.buffers.ledger))

    def inline(self, operands: list[Operands] | None = None) -> None:
        given = operands or self.healthy
        self._forward(given, lambda place: self._sites[place].probe(given[place]))

    def once_a_layer(self) -> None:
        self._forward(self.healthy, lambda place: None if place % 2 else self._probe(place))

    def forked(self, joins_early: bool) -> None:
        """A probe is queued after the model's next kernel, which so stays on the graph's trunk."""
        main, last = self._streams.current_stream(), len(self._sites) - 1

        def probe_the_previous_site(place: int) -> None:
            if place > 0:
                with self._streams.stream(self._side):
                    self._probe(place - 1)
                if joins_early or place == last:
                    main.wait_stream(self._side)

        def fork(place: int) -> None:
            if place < last:
                self._side.wait_stream(main)
            else:
                self._probe(place)

        self._forward(self.healthy, fork, probe_the_previous_site)

    def _probe(self, place: int) -> None:
        self._sites[place].probe(self.healthy[place])

    def _forward(
        self,
        operands: list[Operands],
        at_site: Callable[[int], object],
        after_next_kernel: Callable[[int], object] = lambda _: None,
    ) -> None:
        launch = kernels.neighbour[(self._sizes.programs,)]
        options = {"launch_pdl": True} if self._overlaps else {}
        for place, each in enumerate(operands):
            result = each["output"].view(torch.int32)
            for number in range(_KERNELS_BEFORE_A_SITE):
                words = result.numel() * (number == _KERNELS_BEFORE_A_SITE - 1)
                launch(next(self._weights), result, words, _TILES, self._overlaps, **options)
                if number == 0:
                    after_next_kernel(place)
            at_site(place)

    def _ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.bfloat16, device=self._device)
