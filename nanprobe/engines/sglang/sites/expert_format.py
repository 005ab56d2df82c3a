"""How a layer of experts holds its weights, and how it routes, in a snapshot's terms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nanprobe.engines.common import selections
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.moe import routing
from nanprobe.tracer.writer.snapshots import WEIGHT_BUDGET, Selection

# For a method and a runner: the layout, and the ending of each operand's parameter.
_LAYOUTS = {
    ("UnquantizedFusedMoEMethod", "triton"): ("plain", {"": "weight", "_bias": "weight_bias"}),
    ("CompressedTensorsWNA16MoE", "marlin"): (
        "int4.marlin",
        {"": "weight_packed", "_scale": "weight_scale"},
    ),
}
_CONSTANTS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")


class ExpertFormat:
    def __init__(self, layer: Any, method: Any, router: Any) -> None:
        """`router` is the block's `TopKConfig`, if it has one."""
        self._layer, self._router = layer, router
        self._method = getattr(layer, "scheme", None) or method
        runner = getattr(getattr(self._method, "runner", None), "runner_backend", None)
        name = type(self._method).__name__
        # In the fork this one has no runner, and calls Marlin itself.
        implied = "marlin" if name == "CompressedTensorsWNA16MoE" else "its own kernels"
        self._kind = name, str(getattr(runner, "value", implied))
        self.backend = "{} with {}".format(*self._kind)

    def routing_scalars(self) -> dict[str, Any]:
        layer, router = self._layer, self._router
        config = layer.moe_runner_config
        scalars = {
            "experts": layer.num_experts,
            "top_k": layer.top_k,
            "hidden_size": layer.hidden_size,
            "activation": config.activation,
            "activation_scale": "none",
            "swiglu": [None] * 3,
            "weights_on_input": config.apply_router_weight_on_input,
        }
        if router is None:
            return scalars
        has_bias, is_grouped = router.correction_bias is not None, router.use_grouped_topk
        scoring = "sigmoid" if has_bias and is_grouped else router.scoring_func
        is_in_weights = router.apply_routed_scaling_factor_on_output
        return scalars | {
            "scoring": "the model's own" if router.custom_routing_function else scoring,
            "has_bias": has_bias,
            "groups": (router.num_expert_group or 1) if is_grouped else 1,
            "top_groups": router.topk_group or 1,
            "renormalize": router.renormalize,
            "routed_scaling_factor": (router.routed_scaling_factor or 1) if is_in_weights else 1,
        }

    def routing_weights(self) -> dict[str, Tensor]:
        bias = getattr(self._router, "correction_bias", None)
        return {} if bias is None else {routing.BIAS: bias.data}

    def scalars(self) -> dict[str, Any]:
        layer, method = self._layer, self._method
        config = getattr(method, "moe_runner_config", layer.moe_runner_config)
        layout, endings = _LAYOUTS.get(self._kind, ("unknown", {}))
        is_usual = getattr(method, "num_bits", 4) == 4 and getattr(method, "sym", True)
        is_usual &= config.is_gated and not getattr(method, "actorder", None)
        is_usual &= all(getattr(config, name, None) is None for name in _CONSTANTS)
        names = {
            f"w{number}{operand}": f"{prefix}_{ending}"
            for number, prefix in ((1, "w13"), (2, "w2"))
            for operand, ending in endings.items()
        }
        tensors = self._tensors()
        is_scaled_before = layer.should_fuse_routed_scaling_factor_in_topk
        return self.routing_scalars() | {
            "kernel": self.backend,
            "layout": layout if is_usual else "unknown",
            "arguments": {operand: name for operand, name in names.items() if name in tensors},
            "local_experts": self._count(),
            # The kernel's numbers are then places on this rank, or on the GPU.
            "rebalanced": layer.moe_ep_size > 1 or hasattr(layer.quant_method, "gpu_experts_mask"),
            "output_scale": 1 if is_scaled_before else config.routed_scaling_factor or 1,
        }

    def select_weights(self, snapshot: Snapshot) -> Selection:
        """Choose the weights to save. It runs twice, since the experts may depend on the bias."""
        whole, by_expert, count = self.routing_weights(), {}, self._count()
        for name, tensor in self._tensors().items():
            if tensor.dim() > 1 and len(tensor) == count and tensor.numel() > 2 * count:
                by_expert[name] = tensor
            else:
                whole[f"experts.{name}"] = tensor
        selection = Selection(whole, ask_again=WEIGHT_BUDGET not in snapshot.scalars)
        if not selection.ask_again:
            selections.add_experts(selection, by_expert, snapshot)
        return selection

    def _count(self) -> int:
        return int(
            getattr(self._layer.quant_method, "num_gpu_experts", self._layer.num_local_experts)
        )

    def _tensors(self) -> dict[str, Tensor]:
        found = {}
        for name, tensor in self._layer.named_parameters(recurse=False):
            # Marlin repacks 8-bit scales into a format of its own, under the dtype that they had.
            is_repacked = self._kind[1] == "marlin" and tensor.itemsize == 1
            if tensor.numel():
                found[name] = tensor.data.view(torch.uint8) if is_repacked else tensor.data
        return found
