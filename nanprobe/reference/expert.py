"""One routed expert: its operands, found by the kernel's names for them, and its two GEMMs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import functions, linear
from nanprobe.reference.base import Stages, UnavailableError, operand, scalar, working_dtype
from nanprobe.reference.gemm import Gemm, checked_layout

_ORDERS = {"nvfp4.trtllm": "up_even", "nvfp4.cutlass_up_first": "up_first"}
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
        """The last stage is `down_proj`, which is not yet weighted."""
        stages = self._gemm(1).run(values, "gate_up_proj")
        stages["activation"] = functions.activate(stages["gate_up_proj"], self._function())
        return stages | self._gemm(2).run(stages["activation"], "down_proj")

    @property
    def _arguments(self) -> dict[str, Any]:
        return dict(scalar(self.snapshot, "arguments"))

    def _names(self, name: str) -> set[str]:
        return {f"experts.{name}", f"experts.{self.number}.{name}"}

    def _operand(self, argument: str, *, common: bool = False) -> Tensor | None:
        """With `common`, the kernel reads the first expert's entry for all of them."""
        if (name := self._arguments.get(argument)) is None:
            return None
        if (whole := self.snapshot.tensors.get(f"experts.{name}")) is None:
            return operand(self.snapshot, f"experts.{self.number}.{name}").tensor
        if common or whole.tensor.numel() == 1:
            return whole.tensor[0]
        is_local = len(whole.tensor) == scalar(self.snapshot, "local_experts")
        return whole.tensor[self.place if is_local else self.number]

    def _gemm(self, which: int) -> Gemm:
        snapshot, layout = self.snapshot, layout_of(self.snapshot)
        kind, bias = scalar(snapshot, "activation_scale"), self._operand(f"w{which}_bias")
        if (weight := self._operand(f"w{which}")) is None:
            raise UnavailableError("the snapshot does not name the experts' weights")
        if bias is not None and layout in _ORDERS:
            raise UnavailableError(f"the order and scale of biases in {layout} are not known")
        if kind != "none" and (layout == "plain" or layout.endswith(".marlin")):
            raise UnavailableError(f"the layout {layout} is not known with quantised activations")
        # The second input's peak is over rows that are not at hand. It only shifts the rounding.
        is_batch = kind == "batch" and which == 1
        return Gemm(
            layout,
            weight,
            working_dtype(snapshot),
            scale=self._operand(f"w{which}_scale"),
            zero_points=self._operand(f"w{which}_zp"),
            bias=bias,
            alpha=self._operand(f"g{which}_alphas"),
            input_scale=self._input_scale(which, layout),
            batch_peak=linear.batch_peak(snapshot, "input") if is_batch else None,
            block_shape=linear.block_shape(snapshot.scalars.get("block_shape")),
            quantizes_input=kind != "none",
        )

    def _input_scale(self, which: int, layout: str) -> Tensor | None:
        if not layout.startswith("nvfp4"):
            return self._operand(f"a{which}_scale")
        if which == 1:
            return self._operand("a1_gscale", common=layout in _ORDERS)
        # TRT-LLM reads the second scale only as a factor of the up projection's.
        folded, alpha = self._operand("g1_scale_c"), self._operand("g1_alphas")
        if folded is None or alpha is None:
            return self._operand("a2_gscale")
        if self._function()["name"] == "situ" or "no_mul" in scalar(self.snapshot, "activation"):
            return folded
        return folded if folded == 0 else folded / alpha

    def _function(self) -> functions.Settings:
        name, layout = scalar(self.snapshot, "activation"), layout_of(self.snapshot)
        if (known := _FUNCTIONS.get(name)) is None or ("order" in known and layout in _ORDERS):
            raise UnavailableError(f"there is no reference for the activation {name} in {layout}")
        if name == "situ":
            given = zip(("beta", "linear_beta"), scalar(self.snapshot, "situ"), strict=True)
        else:
            given = zip(("alpha", "beta", "limit"), scalar(self.snapshot, "swiglu"), strict=True)
        constants = {key: value for key, value in given if value is not None}
        return {"order": _ORDERS.get(layout, "gate_first")} | known | constants


def layout_of(snapshot: Snapshot) -> str:
    return checked_layout(snapshot.scalars.get("layout"), snapshot.scalars.get("kernel"))
