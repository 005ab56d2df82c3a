"""What the workers and the scheduler tell each other. It rides on vLLM's own messages."""

from dataclasses import dataclass, field
from typing import Any

from nanprobe.tracer.containment import Action
from nanprobe.tracer.verdicts import Damage

# A step's output has fixed slots, so the verdict goes into its table of NaN counts, under a key
# that no request's id can equal.
VERDICT_KEY: Any = ("nanprobe",)
ORDERS_ATTRIBUTE = "nanprobe_orders"  # of a `SchedulerOutput`
NULL_BLOCK = 0


@dataclass
class Verdict:
    """From the worker that replies. A healthy step has none."""

    damage: dict[str, Damage] = field(default_factory=dict)  # by the request's id
    # The KV blocks of each request's bad tokens, in case the scheduler has freed them meanwhile.
    blocks: dict[str, set[int]] = field(default_factory=dict)
    draft_blocks: set[int] = field(default_factory=set)  # that a draft spoilt in earlier steps


@dataclass
class Findings:
    """From each worker, about the KV blocks that it was asked to scan."""

    bad: set[int] = field(default_factory=set)
    unreadable: set[int] = field(default_factory=set)


@dataclass
class Orders:
    """To every worker, for the start of a step. A healthy server sends none."""

    zero: set[int] = field(default_factory=set)
    actions: list[Action] = field(default_factory=list)
