"""Looks for trouble in the peaks that every probe records anyway. None of it is an incident."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import decode_peaks
from nanprobe.engines.profile import Words
from nanprobe.numerics.formats import DTYPES
from nanprobe.tracer.history import History
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step
from nanprobe.tracer.threads import LogBudget

_JUMP = 32  # times the largest peak that the site has ever had
_KNOWN_AFTER = 64  # steps with a peak
_FLOAT16_LIMIT = torch.finfo(torch.float16).max
_ZERO_KEY = 1  # the lower half of a peak word is the peak's bits + 1, or 0 if there was none
_QUIET_SECONDS = 600.0  # for each site and kind

_LINES = {
    "all_zeros": "{site} put out nothing but zeros",
    "peak_jump": "{site} reached {peak:.3g}, though it had never passed {before:.3g}",
    "near_float16_limit": "{site} reached {peak:.0f}, and float16 ends at 65504",
}


class EarlyWarnings:
    def __init__(self, sites: Sequence[Site], history: History, words: Words) -> None:
        self.counts = dict.fromkeys(_LINES, 0)
        self._sites, self._history, self._words = sites, history, words
        # Other replicas' padding is among the pooled rows, so their peaks mean nothing.
        exempt = [each.operation.follows_request or each.space == layout.POOLED for each in sites]
        self._is_judged = ~np.array(exempt, bool)
        self._largest = np.zeros(len(sites), np.float32)
        self._steps_seen = np.zeros(len(sites), np.int64)
        self._quiet_until = np.zeros((len(_LINES), len(sites)))
        self._budget = LogBudget(burst=8, interval=_QUIET_SECONDS)

    def examine(self, steps: Sequence[Step], words: NDArray[np.int64]) -> None:
        """Look for warnings in the peak words of healthy steps, given as steps by sites."""
        # Words order as their peaks do, so the extremes show whether any step needs decoding.
        top, keys = words.max(0, keepdims=True), words.astype(np.uint32)
        *found, largest = self._judge(top)
        if any(each.any() for each in found) or (keys == _ZERO_KEY).any():
            self._look_closer(steps, words)
        self._largest = largest[-1]
        self._steps_seen += np.count_nonzero(keys, axis=0)

    def _judge(self, words: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
        """Give a flag for each kind of warning, and then the running maximum of the peaks."""
        peaks = decode_peaks(words)
        is_seen = (peaks >= 0) & (peaks < np.inf) & self._is_judged
        peaks = np.where(is_seen, peaks, 0)
        largest = np.maximum.accumulate(np.vstack([self._largest, peaks]))
        is_known = (self._steps_seen >= _KNOWN_AFTER) & (largest[:-1] > 0)
        return (
            is_seen & (peaks == 0),
            is_known & (peaks / _JUMP > largest[:-1]),
            (words >> 32 == DTYPES.index(torch.float16)) & (peaks > _FLOAT16_LIMIT / 2),
            largest,
        )

    def _look_closer(self, steps: Sequence[Step], words: NDArray[np.int64]) -> None:
        *found, largest = self._judge(words)
        peaks = decode_peaks(words)
        for kind, flags, quiet_until in zip(_LINES, found, self._quiet_until, strict=True):
            for index in np.flatnonzero(flags.any(0) & (quiet_until <= steps[-1].time)).tolist():
                quiet_until[index] = steps[-1].time + _QUIET_SECONDS
                row = int(flags[:, index].argmax())
                figures = {"peak": peaks[row, index], "before": largest[row, index]}
                self._warn(kind, self._sites[index], steps[row], figures)

    def _warn(self, kind: str, site: Site, step: Step, figures: dict[str, float]) -> None:
        # A rank's own experts may get none of a step's tokens.
        if kind == "all_zeros" and any(
            map(site.scalars.get, ("expert_parallel", "has_some_experts"))
        ):
            return
        self.counts[kind] += 1
        line = _LINES[kind].format(site=site.name, **figures)
        self._history.add_warning(step, kind, line)
        when = f"{self._words.step} {step.number}"
        self._budget.log(logging.WARNING, f"early warning in {when}: {line}.")
