"""What a planted fault is, and the files through which launchers and workers share faults."""

import json
import math
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch

Leaf = Literal[
    "prefill",
    "merge",
    "decode",
    "cache_write",
    "cache_gather",
    "moe",
    "cpu_experts",
    "attention",
    "indexer",
    "convolution",
    "recurrent",
    "lora",
    "top_k_top_p",
    "logprobs",
]
RowChoice = Literal["chosen", "padding", "all"]
Part = Literal["any", "new_tokens", "context"]
During = Literal["any", "warm_up", "dummy", "served"]
Target = Literal["output", "lse", "state"]
LEAVES: tuple[Leaf, ...] = get_args(Leaf)

# The experts' stand-ins differ by checkpoint, so "moe" takes any name.
_DEFECTS: dict[Leaf, tuple[str, ...]] = {
    "decode": ("reads_tail", "reads_null_block", "neighbours_page", "overwrites_table"),
    "attention": ("reads_tail", "reads_null_block", "reads_before_window"),
    "merge": ("unguarded",),
    "top_k_top_p": ("packed_rows",),
}


@dataclass(frozen=True)
class Fault:
    """Makes one leaf kernel write `value` into its output. A filter left as None matches all.

    Attributes:
        leaf: The kernel to break.
        layer: The decoder layer's index in the whole model.
        rank: `Worker.rank`, which counts tensor and pipeline ranks within one replica.
        min_kv_len: Attention and gather leaves hit each request with at least this many keys
            in the call. Other leaves fire when the step holds a sequence this long.
        value: What is written.
        times: The number of calls that it fires in, on each worker.
        dp_rank: The data-parallel replica.
        rows: "chosen" rows are hit in served steps only. "padding" and "all" also fire in
            profiling, warm-up, capture and dummy steps.
        row: The chosen row of "moe", "merge" and "cache_write", as an index into the rows that
            are not padding.
        part: For "prefill": the call over the new tokens, or those over chunks of context.
        witness: Save the call's arguments and outputs whenever the fault fires.
        defect: Instead of writing `value`, the leaf computes with this named mistake.
        during: The kind of step. "warm_up" is all that precedes serving, capture included.
            "dummy" is a later step without requests, as an idle replica runs.
        target: For "prefill": write to the output, or only to the log-sum-exp. For "recurrent":
            to the output, or only to the stored state.
        draft: True for the draft model's layers only, and False for the target's only.
    """

    leaf: Leaf
    layer: int | None = None
    rank: int | None = None
    min_kv_len: int = 0
    value: float = math.nan
    times: int | None = None
    dp_rank: int | None = None
    rows: RowChoice = "chosen"
    row: int = -1
    part: Part = "any"
    witness: bool = False
    defect: str | None = None
    during: During = "any"
    target: Target = "output"
    draft: bool | None = None

    def __post_init__(self) -> None:
        kinds = {"leaf": Leaf, "rows": RowChoice, "part": Part, "during": During, "target": Target}
        for field, choices in kinds.items():
            given = getattr(self, field)
            if given not in get_args(choices):
                raise ValueError(f"{field} is {given!r}; choose from {get_args(choices)}")
        if self.part != "any" and self.leaf != "prefill":
            raise ValueError(f"only the prefill leaf has parts, and this is {self.leaf!r}")
        if self.target == "lse" and self.leaf != "prefill":
            raise ValueError(f"only prefill has the target 'lse', and this is {self.leaf!r}")
        if self.target == "state" and self.leaf != "recurrent":
            raise ValueError(f"only recurrent has the target 'state', and this is {self.leaf!r}")
        defects = _DEFECTS.get(self.leaf, ())
        if self.defect is not None and self.leaf != "moe" and self.defect not in defects:
            raise ValueError(f"defect is {self.defect!r}; {self.leaf!r} has {defects or 'none'}")
        if self.during in ("warm_up", "dummy") and self.rows == "chosen" and not self.defect:
            raise ValueError(
                f"during {self.during!r} no row is live; set rows to 'padding' or 'all'"
            )


class FaultFolder:
    """The current faults, and the witnesses of those that fired."""

    def __init__(self, folder: Path) -> None:
        self._plan = folder / "faults.json"
        self._witnesses = folder / "witnesses"

    def plant(self, faults: Iterable[Fault]) -> None:
        # The id makes planting the same faults again a new plan, which restarts their counts.
        plan = {"id": uuid.uuid4().hex, "faults": [asdict(fault) for fault in faults]}
        draft = self._plan.with_suffix(".draft")
        draft.write_text(json.dumps(plan))
        draft.replace(self._plan)

    def plan(self) -> tuple[str, list[Fault]]:
        """The id of the latest planting, and its faults."""
        plan = json.loads(self._plan.read_text())
        return plan["id"], [Fault(**fields) for fields in plan["faults"]]

    def save_witness(self, name: str, witness: dict[str, Any]) -> None:
        self._witnesses.mkdir(exist_ok=True)
        draft = self._witnesses / f"{name}.draft"
        torch.save(witness, draft)
        draft.replace(draft.with_suffix(".pt"))

    def witnesses(self) -> list[dict[str, Any]]:
        return [torch.load(path) for path in sorted(self._witnesses.glob("*.pt"))]

    def forget_witnesses(self) -> None:
        for path in self._witnesses.glob("*.pt"):
            path.unlink()
