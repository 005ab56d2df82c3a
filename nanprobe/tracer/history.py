"""The last few hundred steps, kept raw until an incident asks for them."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import decode_peaks
from nanprobe.incident.timeline import Table, Timeline
from nanprobe.tracer.site import Site, layer_index
from nanprobe.tracer.step import Integers, Step

_EVENTS = 256
_STEP_COLUMNS = ("step", "time", "tokens", "padded_tokens", "requests", "longest_kv", "graph_mode")
_Entry = tuple[tuple[int, float, Integers, int, Integers, str], NDArray[np.int64]]
_Event = tuple[int, float, str, str]


@dataclass(frozen=True)
class FrozenHistory:
    """History as it stood at one moment."""

    entries: tuple[_Entry, ...]
    events: tuple[_Event, ...]

    def to_timeline(self, sites: Sequence[Site]) -> Timeline:
        words = np.stack([words for _, words in self.entries])
        layers = [layer_index(site.name) for site in sites]
        rows = [
            (site.name, site.kind, -1 if layer is None else layer)
            for site, layer in zip(sites, layers, strict=True)
        ]
        steps = [
            (number, when, int(new.sum()), padded, len(new), int(kv.max(initial=0)), mode)
            for (number, when, new, padded, kv, mode), _ in self.entries
        ]
        return Timeline(
            steps=_table(_STEP_COLUMNS, steps),
            sites=_table(("name", "kind", "layer"), rows),
            events=_table(("step", "time", "name", "detail"), sorted(self.events)),
            activity={
                "peak": decode_peaks(words[..., layout.SITE_PEAK]),
                "order": words[..., layout.SITE_ORDER].astype(np.int32),
            },
        )


class History:
    def __init__(self, steps: int) -> None:
        self._entries: deque[_Entry] = deque(maxlen=steps)
        self._events: deque[_Event] = deque(maxlen=_EVENTS)
        self._warnings: deque[_Event] = deque(maxlen=_EVENTS)  # apart, so they crowd nothing out
        self.add_event(0, "start")

    def add_step(self, step: Step, site_words: NDArray[np.int64]) -> None:
        batch = step.batch
        row = (
            step.number,
            step.time,
            batch.query_lens,
            batch.padded_tokens,
            batch.kv_lens,
            batch.graph_mode,
        )
        self._entries.append((row, site_words))

    def add_event(self, after_step: int, name: str, detail: str = "") -> None:
        self._events.append((after_step, time.time(), name, detail))

    def add_warning(self, step: Step, name: str, detail: str) -> None:
        self._warnings.append((step.number, step.time, name, detail))

    def freeze(self) -> FrozenHistory:
        return FrozenHistory(tuple(self._entries), tuple(self._events) + tuple(self._warnings))


def _table(names: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
