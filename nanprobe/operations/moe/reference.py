"""An MoE layer on one rank: routing, this rank's experts, and the shared experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.gemm import Gemm
from nanprobe.operations.common.layouts import LAYOUTS, checked_layout
from nanprobe.operations.common.reference import Reach, Reference, Stages, marker, require_room
from nanprobe.operations.dense.reference import (
    Formula,
    activate,
    batch_peak,
    block_shape,
    feed_forward,
)
from nanprobe.operations.moe import MOE, routing

_WITH_ONE_INPUT_SCALE = ("nvfp4.trtllm", "nvfp4.cutlass_up_first")
# vLLM's name for an MoE's activation, and its constants unless the layer has others.
_FUNCTIONS: dict[str, dict[str, Any]] = {
    "gelu": {"name": "gelu_and_mul"},
    "gelu_tanh": {"name": "gelu_tanh_and_mul"},
    "swigluoai": {"name": "swiglu", "order": "gate_even", "alpha": 1.702, "beta": 1, "limit": 7},
    "swigluoai_uninterleave": {"name": "swiglu"},
    "silu": {"name": "swiglu"},
    "swiglustep": {"name": "swiglu_step", "limit": 7},
    "situ": {"name": "situ"},
    **{f"{name}_no_mul": {"name": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}


def _moe(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Compute an MoE. Experts' stages are [rows, choices, width], and zero for other ranks'."""
    _require_own_work(snapshot)
    values = snapshot.input_rows("input", rows, dtype)
    places = routing.local_places(snapshot)
    ids, weights = routing.choices(snapshot, rows)
    require_room(*ids.shape, values.shape[1])
    stages = {"routing weights": marker(weights)}
    on_input = bool(snapshot.scalars.get("weights_on_input"))
    for number in ids[ids >= 0].unique().tolist():
        own = torch.nonzero(ids == number, as_tuple=True)
        if number not in places:
            weights = weights.masked_fill(ids == number, 0)
            continue
        given = values[own[0]] * weights[own][:, None] if on_input else values[own[0]]
        for name, result in Expert(snapshot, number, places[number]).run(given).items():
            if name not in stages:
                require_room(*ids.shape, *result.shape[1:])
                stages[name] = result.new_zeros(*ids.shape, *result.shape[1:])
            stages[name][own] = result
    # The kernel's width may be padded, and so may the input's.
    recorded = snapshot.tensors.get("output")
    width = min(values.shape[1], recorded.tensor.shape[-1]) if recorded else values.shape[1]
    parts = stages.get("down_proj", values.new_zeros(*ids.shape, width))[..., :width]
    if recorded and recorded.tensor.dim() == 3:
        # A later kernel applies the routing weights. Here it only counts whether they are finite.
        output = _in_recorded_order(snapshot, rows, parts) + 0 * weights.sum(1)[:, None, None]
    else:
        output = (parts if on_input else parts * weights[..., None]).sum(1)
        output = output * float(snapshot.scalars.get("output_scale", 1))
    return stages | _shared(snapshot, rows, dtype) | {"output": output}


def _rows_with_experts(snapshot: Snapshot, rows: Tensor) -> Reach:
    """Find the rows whose experts were all kept, which is seldom more than a few."""
    _require_own_work(snapshot)
    places, ids = routing.local_places(snapshot), routing.choices(snapshot, rows)[0]
    used = places.keys() & ids.unique().tolist()
    lacking = [each for each in used if not Expert(snapshot, each, places[each]).is_kept]
    kept = rows[~torch.isin(ids, ids.new_tensor(lacking)).any(1)]
    if (
        layout_of(snapshot).startswith("nvfp4")
        and snapshot.scalars.get("activation_scale") == "row"
    ):
        return Reach(kept, kept[:0], "it has no model of NVFP4 with a global scale for each token")
    return Reach(kept, kept, "the weights of the rows' experts were not kept")


def _require_own_work(snapshot: Snapshot) -> None:
    layout_of(snapshot)
    if snapshot.scalars.get("combines_ranks"):
        raise UnavailableError("the output includes the work of other ranks' experts")


def _shared(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    if "shared_output" not in snapshot.tensors:
        return {}
    source = "shared_input" if "shared_input" in snapshot.tensors else "input"
    try:
        values = snapshot.input_rows(source, rows, dtype)
        stages = feed_forward(snapshot, "shared_experts.", values, source)
    except UnavailableError as error:
        if snapshot.rows_of("shared_output", rows, dtype).isfinite().all():
            return {}  # the fault, if there is one, lies in the routed experts
        raise UnavailableError(f"for the shared experts, {error}") from error
    output = stages.pop("output")
    named = {f"shared experts' {name}": values for name, values in stages.items()}
    return named | {"shared_output": output}


def _in_recorded_order(snapshot: Snapshot, rows: Tensor, parts: Tensor) -> Tensor:
    """Put the experts' outputs in the order in which the kernel wrote its deferred output."""
    if "topk_ids" in snapshot.tensors:
        return parts
    recorded = snapshot.rows_of("output", rows, parts.dtype)[..., : parts.shape[2]]
    # The nearest pair first, so that a slot that is wrong gets what the others leave.
    distances = torch.cdist(recorded, parts).nan_to_num(torch.finfo(parts.dtype).max)
    count, each = parts.shape[1], torch.arange(len(rows))
    ordered = torch.empty_like(parts)
    for _ in range(count):
        nearest = distances.flatten(1).argmin(1)
        slot, choice = nearest // count, nearest % count
        ordered[each, slot] = parts[each, choice]
        distances[each, slot] = distances[each, :, choice] = torch.inf
    return ordered


@dataclass(frozen=True)
class Expert:
    snapshot: Snapshot
    number: int  # in the whole layer
    place: int  # on this rank

    @property
    def is_kept(self) -> bool:
        names = map(str, self._arguments.values())
        return all(self._names(name) & self.snapshot.tensors.keys() for name in names)

    def run(self, values: Tensor) -> Stages:
        """Run the expert. The last stage is `down_proj`, before the routing weight."""
        stages = self._gemm(1).run(values, "gate_up_proj")
        if "humming" in layout_of(self.snapshot):  # which pads after both halves, and not each
            halves = 1 if "no_mul" in self.snapshot.scalar("activation") else 2
            width = halves * self.snapshot.scalar("intermediate_size")
            stages["gate_up_proj"] = stages["gate_up_proj"][:, :width]
        stages["activation"] = activate(stages["gate_up_proj"], self._function())
        return stages | self._gemm(2).run(stages["activation"], "down_proj")

    @property
    def _arguments(self) -> dict[str, Any]:
        return dict(self.snapshot.scalar("arguments"))

    def _names(self, name: str) -> set[str]:
        return {f"experts.{name}", f"experts.{self.number}.{name}"}

    def _operand(self, argument: str, *, common: bool = False) -> Tensor | None:
        """Fetch this expert's part of an operand. With `common`, all use the first expert's."""
        if (name := self._arguments.get(argument)) is None:
            return None
        if (whole := self.snapshot.tensors.get(f"experts.{name}")) is None:
            return self.snapshot.operand(f"experts.{self.number}.{name}").tensor
        if common or whole.tensor.numel() == 1:
            return whole.tensor[0]
        is_local = len(whole.tensor) == self.snapshot.scalar("local_experts")
        return whole.tensor[self.place if is_local else self.number]

    def _gemm(self, which: int) -> Gemm:
        snapshot, layout = self.snapshot, layout_of(self.snapshot, which)
        kind, bias = snapshot.scalar("activation_scale"), self._operand(f"w{which}_bias")
        if (weight := self._operand(f"w{which}")) is None:
            raise UnavailableError("the snapshot does not name the experts' weights")
        if bias is not None and LAYOUTS[layout].by_output is None:
            raise UnavailableError(f"the order and scale of biases in {layout} are not known")
        if kind != "none" and LAYOUTS[layout].takes_16_bits:
            raise UnavailableError(f"the layout {layout} is not known with quantised activations")
        # The second input's peak is over rows that are not at hand. It only shifts the rounding.
        is_batch = kind == "batch" and which == 1
        return Gemm(
            layout,
            weight,
            snapshot.working_dtype,
            scale=self._operand(f"w{which}_scale"),
            zero_points=self._operand(f"w{which}_zp"),
            bias=bias,
            alpha=self._operand(f"g{which}_alphas"),
            input_scale=self._input_scale(which, layout),
            batch_peak=batch_peak(snapshot, "input") if is_batch else None,
            block_shape=block_shape(snapshot.scalars.get("block_shape")),
            quantizes_input=kind != "none",
            scales_are_powers_of_two=which in snapshot.scalars.get("power_of_two_scales", []),
        )

    def _input_scale(self, which: int, layout: str) -> Tensor | None:
        if not layout.startswith("nvfp4"):
            return self._operand(f"a{which}_scale")
        if which == 1:
            return self._operand("a1_gscale", common=layout in _WITH_ONE_INPUT_SCALE)
        # TRT-LLM reads the second scale only as a factor of the up projection's.
        folded, alpha = self._operand("g1_scale_c"), self._operand("g1_alphas")
        if folded is None or alpha is None:
            return self._operand("a2_gscale")
        if self._function()["name"] == "situ" or "no_mul" in self.snapshot.scalar("activation"):
            return folded
        return folded if folded == 0 else folded / alpha

    def _function(self) -> Formula:
        name, layout = self.snapshot.scalar("activation"), layout_of(self.snapshot)
        known, order = _FUNCTIONS.get(name), LAYOUTS[layout].halves
        # Of the loaders that reorder the rows, only MXFP4's expects interleaved ones.
        if known is None or ("order" in known and order and layout != "mxfp4.trtllm"):
            raise UnavailableError(f"there is no reference for the activation {name} in {layout}")
        if name == "situ":
            given = zip(("beta", "linear_beta"), self.snapshot.scalar("situ"), strict=True)
        else:
            given = zip(("alpha", "beta", "limit"), self.snapshot.scalar("swiglu"), strict=True)
        constants = {key: value for key, value in given if value is not None}
        return known | constants | ({"order": order} if order else {})


def layout_of(snapshot: Snapshot, gemm: int = 1) -> str:
    scalars = snapshot.scalars
    layout = scalars.get(f"w{gemm}_layout", scalars.get("layout"))
    return checked_layout(layout, scalars.get("kernel"))


REFERENCES = {MOE: Reference(_moe, _rows_with_experts, near_ties=routing.near_ties)}
