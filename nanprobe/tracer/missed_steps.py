"""Steps that the model served and nanprobe did not see."""

import time

from nanprobe.errors import log
from nanprobe.tracer.history import History

# Longer than a usual scrape interval, so that a fault that comes and goes shows in the metrics.
HOLD_SECONDS = 60.0


class MissedSteps:
    """One missed step makes the worker blind. Only a step that is read can end that."""

    def __init__(self, history: History) -> None:
        self.is_blind = False
        self._history, self._latest = history, 0.0

    def miss(self, step: int, reason: str) -> None:
        self._latest = time.monotonic()
        if not self.is_blind:
            self.is_blind = True
            self._history.add_event(step, "blind", reason)
            log.error("nanprobe: this worker is blind: %s. The model runs on.", reason)

    def see(self, step: int) -> None:
        if self.is_blind and time.monotonic() - self._latest >= HOLD_SECONDS:
            self.is_blind = False
            self._history.add_event(step, "sees_again")
            log.warning("nanprobe: this worker sees again, and has missed no step for a minute.")
