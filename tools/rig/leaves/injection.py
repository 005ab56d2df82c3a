"""Decides which faults fire in a call of a leaf, and writes them into its output."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig.faults import During, Fault, FaultFolder
from rig.virtual_memory import mapped_rows


@dataclass(frozen=True)
class Site:
    """What only vLLM's Python knows about a call. Graphs freeze it along with the arguments.

    Attributes:
        own_rows: This replica's share of an MoE's rows, when several replicas pool theirs.
    """

    layer: int | None = None
    own_rows: slice | None = None


@dataclass(frozen=True)
class Step:
    """The batch in flight. `served` is false in profiling, warm-up, capture and dummy steps."""

    served: bool
    real_tokens: int
    longest_sequence: int
    warming_up: bool = False

    @property
    def kind(self) -> During:
        if self.served:
            return "served"
        return "warm_up" if self.warming_up else "dummy"


@dataclass(frozen=True)
class Rows:
    """Where faults can land in a leaf's output.

    Attributes:
        live: The rows that `Fault.row` picks from.
        requests: Instead of `live`: each request's last row, and its number of keys.
    """

    live: Sequence[int] = ()
    requests: Sequence[tuple[int, int]] | None = None
    padding: Sequence[int] = ()


class Injector:
    """One worker's view of the planted faults."""

    def __init__(self, folder: FaultFolder, rank: int, dp_rank: int, step: Callable[[], Step]):
        self.folder = folder
        self.rank = rank
        self.dp_rank = dp_rank
        self.step = step
        # vLLM numbers a draft model's layers on from the target's.
        self.first_draft_layer: int | None = None
        self.calls: Counter[str] = Counter()
        self.fired: Counter[tuple[str, int]] = Counter()

    def run(
        self, leaf: str, site: Site, arguments: Mapping[str, Any], body: Callable[["Call"], Any]
    ) -> Any:
        """Runs `body` as one call of `leaf`."""
        self.calls[leaf] += 1
        plan, faults = self.folder.plan()
        armed = {
            (plan, index): fault
            for index, fault in enumerate(faults)
            if fault.leaf == leaf
            and fault.layer in (None, site.layer)
            and fault.rank in (None, self.rank)
            and fault.dp_rank in (None, self.dp_rank)
            and fault.draft in (None, self._is_draft(site))
            and (fault.during == "any" or fault.during == self.step().kind)
            and (fault.times is None or self.fired[plan, index] < fault.times)
        }
        # Copied first, since a kernel may write over its own input.
        inputs = _copies(arguments) if any(fault.witness for fault in armed.values()) else {}
        call = Call(self, site, armed)
        result = body(call)
        if call.witnessed_rows:
            where = {"leaf": leaf, "layer": site.layer, "rank": self.rank, "dp_rank": self.dp_rank}
            witness = {**inputs, **_copies(call.evidence), **where, "rows": call.witnessed_rows}
            self.folder.save_witness(f"{time.time_ns()}-{self.dp_rank}-{self.rank}", witness)
        return result

    def _is_draft(self, site: Site) -> bool:
        first = self.first_draft_layer
        return first is not None and site.layer is not None and site.layer >= first


class Call:
    """One execution of a leaf, on a launch or on a graph's replay."""

    def __init__(self, injector: Injector, site: Site, armed: dict[tuple[str, int], Fault]):
        self._injector = injector
        self._site = site
        self._armed = armed
        self.witnessed_rows: list[int] = []
        # What a witness holds besides the arguments.
        self.evidence: dict[str, Tensor] = {}

    def token_rows(self, total: int) -> Rows:
        """The rows of an output that has one for each token of the padded batch."""
        own = range(total)[self._site.own_rows or slice(None)]
        real = self._injector.step().real_tokens
        return Rows(live=own[:real], padding=own[real:])

    def has_defect(self, name: str) -> bool:
        return any(fault.defect == name for fault in self._armed.values())

    def corrupt(
        self,
        output: Tensor,
        rows: Rows,
        part: str = "any",
        lse: Tensor | None = None,
        state: Callable[[int], Tensor] | None = None,
    ) -> list[int]:
        """Fires the faults that apply, and returns the rows that they hit.

        `lse` is [rows, heads], and is given when the caller of the kernel asked for it.
        `state` gives the recurrent state that the kernel stored for a row's request.
        """
        self.evidence["output"] = output
        hit: list[int] = []
        for key, fault in self._armed.items():
            targets = self._targets(fault, rows, len(output))
            if fault.defect or not targets or fault.part not in ("any", part):
                continue
            written = lse if fault.target == "lse" else output
            if written is None:
                continue
            if fault.target == "state":
                if state is None:
                    raise NotImplementedError("the rig cannot reach this kernel's state")
                for row in targets:
                    state(row)[0, 0, 0] = fault.value
            elif fault.rows == "chosen" and output.dim() == 3:
                written[targets, 0] = fault.value
            else:
                written[targets] = fault.value
            self._injector.fired[key] += 1
            hit += targets
            if fault.witness:
                self.witnessed_rows += targets
        return hit

    def _targets(self, fault: Fault, rows: Rows, total: int) -> list[int]:
        if fault.rows == "all":
            return list(range(total))
        if fault.rows == "padding":
            return list(rows.padding)
        step = self._injector.step()
        if not step.served:
            return []
        if rows.requests is not None:
            return [row for row, keys in rows.requests if keys >= fault.min_kv_len]
        has_row = -len(rows.live) <= fault.row < len(rows.live)
        return (
            [rows.live[fault.row]] if has_row and step.longest_sequence >= fault.min_kv_len else []
        )


def _copies(values: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors and plain scalars: what `torch.load` reads back without importing vLLM."""
    copies = {}
    for name, value in values.items():
        # FlashInfer's scratch memory is hundreds of megabytes, and the stand-in never reads it.
        if isinstance(value, Tensor) and name != "workspace_buffer":
            copies[name] = mapped_rows(value.data).clone(memory_format=torch.contiguous_format)
    scalars = {name: v for name, v in values.items() if type(v) in (bool, int, float, str)}
    return {**scalars, **copies}
