"""What a worker knows of poison that outlasts its request, and of what was done about it."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nanprobe.tracer.step import Hit

# Longer than a usual scrape interval, and than a readiness probe takes to give up.
POISONED_SECONDS = 60.0
_REMEMBERED = 4096


@dataclass(frozen=True)
class Action:
    """What the scheduler did about one bad step."""

    outcomes: dict[str, str]  # an `Outcome` for each request's id
    blocks: int  # KV blocks that left the prefix cache, to be zeroed


class Containment:
    """The engine's plugin sets the public attributes. Without one, nothing is contained."""

    def __init__(self) -> None:
        self.mode = "off"  # as it is in force
        self.refusal = ""  # why it is off, though it was set
        self.poison_advice = ""  # for the log, when a fault leaves NaN that later requests can read
        self.outcomes: Counter[str] = Counter()
        self.on_hit: Callable[[Hit], None] = lambda _: None  # on the read-back thread
        self._poisoned_read = 0, 0.0  # the latest one's step and time
        self._cleaned_after = 0
        self._actions: deque[tuple[int, Action]] = deque(maxlen=_REMEMBERED)
        # The step, the request's id and the incident of each hit that no action has answered.
        self._unanswered: deque[tuple[int, str, str]] = deque(maxlen=_REMEMBERED)

    @property
    def is_on(self) -> bool:
        return self.mode != "off"

    @property
    def is_poisoned(self) -> bool:
        """Whether a request has lately read bad KV blocks, and nobody has cleaned them since."""
        step, when = self._poisoned_read
        return step > self._cleaned_after and time.monotonic() - when < POISONED_SECONDS

    def note_action(self, last_step: int, action: Action) -> None:
        """Note an action that answers the hits up to `last_step`. For the serving thread."""
        if action.blocks:
            self._cleaned_after = last_step
        self._actions.append((last_step, action))

    def actions_due(self, step_read: int) -> Iterator[tuple[int, Action]]:
        """Take the actions whose hits have all gone to the writer. For the read-back thread."""
        while self._actions and self._actions[0][0] <= step_read:
            yield self._actions.popleft()

    def note_hit(self, incident: str, hit: Hit, *, read_poison: bool) -> None:
        """Note the incident that a hit began or repeated. For the writer thread."""
        if read_poison:
            self._poisoned_read = hit.step.number, time.monotonic()
        if self.is_on:
            names = hit.step.batch.request_ids
            self._unanswered.extend((hit.step.number, names[at], incident) for at in hit.affected)

    def share_out(self, last_step: int, action: Action) -> dict[str, Counter[str]]:
        """Count an action's outcomes by incident, the earliest first. For the writer thread.

        A request counts under its first hit. One that had none counts under the earliest incident.
        """
        incidents: dict[str, str] = {}
        for _ in range(len(self._unanswered)):
            step, request, incident = entry = self._unanswered.popleft()
            if step <= last_step and request in action.outcomes:
                incidents.setdefault(request, incident)
            else:
                self._unanswered.append(entry)
        shares = {incident: Counter[str]() for incident in incidents.values()}
        for request, outcome in action.outcomes.items() if shares else ():
            shares[incidents.get(request) or next(iter(shares))][outcome] += 1
        return shares
