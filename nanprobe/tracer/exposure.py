"""Counts healthy traffic by phase, KV length and batch size, for `nanprobe triage`."""

from collections.abc import Sequence

import numpy as np

from nanprobe.incident.exposure import Exposure
from nanprobe.tracer.step import StepBatch

_PHASES = ("decode", "prefill")
_POWERS = 33  # 0, and every power of two in an int32


class ExposureCounter:
    def __init__(self) -> None:
        self._counts = np.zeros((len(_PHASES), _POWERS, _POWERS), np.int64)

    def add(self, batches: Sequence[StepBatch]) -> None:
        """Many steps at once, since NumPy's cost is mostly for each call."""
        sizes = np.array([len(batch.kv_lens) for batch in batches])
        phases = np.concatenate([batch.prefilling for batch in batches]).astype(np.intp)
        lengths = np.concatenate([batch.kv_lens for batch in batches])
        # A number's binary exponent is its count of bits.
        places = phases, np.frexp(lengths)[1], np.frexp(sizes)[1].repeat(sizes)
        cells = np.ravel_multi_index(places, self._counts.shape, mode="clip")
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)

    def table(self) -> Exposure:
        table: Exposure = {}
        for phase, length, size in np.argwhere(self._counts).tolist():
            by_size = table.setdefault(_PHASES[phase], {}).setdefault(str(1 << length >> 1), {})
            by_size[str(1 << size >> 1)] = int(self._counts[phase, length, size])
        return table
