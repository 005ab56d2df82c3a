"""The MoE of 0.18 and 0.20: one `FusedMoE` module holds the weights, and owns a plain runner.

These two views give it the shape of later releases, in which the runner is the module and holds
the routed experts.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from nanprobe.engines.common.patching import observe

# Where the oldest methods keep what the others call `w13_weight` and `w2_weight`.
_PACKED = {"w13_weight": "w13_weight_packed", "w2_weight": "w2_weight_packed"}


def is_layer(module: Any) -> bool:
    return hasattr(module, "local_num_experts") and hasattr(module, "runner")


class LayerAsExperts:
    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        if name in _PACKED and not hasattr(self._layer, name):
            name = _PACKED[name]
        return getattr(self._layer, name)

    @property
    def expert_map_manager(self) -> Any:
        return SimpleNamespace(expert_map=self._layer._expert_map)


class LayerAsRunner:
    def __init__(self, layer: Any) -> None:
        self._layer, self.routed_experts = layer, LayerAsExperts(layer)
        self.moe_config, self.router, self.gate = layer.moe_config, layer.router, layer.runner.gate
        shared = layer.runner.shared_experts
        is_wrapped = shared is None or hasattr(shared, "_layer")
        self.shared_experts = shared if is_wrapped else SimpleNamespace(_layer=shared)

    def scalars(self, form: str) -> dict[str, str]:
        """Record the dtype to which these kernels round the routing bias in each call."""
        is_rounded = form in ("NVFP4", "INT4") and self._layer.quant_method.is_monolithic
        return {"bias_dtype": "bfloat16"} if is_rounded else {}

    def listen(
        self,
        note_logits: Callable[[Tensor, Tensor], None],
        note_routing: Callable[[Tensor, Tensor, Tensor], None],
        probe: Callable[..., None],
        forget: Callable[[], None],
    ) -> None:
        """Wrap the layer so that each callback gets the same arguments as in later releases."""

        def entered(layer: Any, hidden_states: Tensor, router_logits: Tensor, *_: Any) -> None:
            note_logits(hidden_states, router_logits)  # a placeholder, if the gate runs inside

        def gated(result: tuple[Tensor, Any], x: Tensor) -> None:
            note_logits(x, result[0])

        def routed(result: tuple[Tensor, Tensor], hidden_states: Tensor, **_: Any) -> None:
            note_routing(hidden_states, *result)

        def left(result: Any, layer: Any, *arguments: Any) -> None:
            probe(result, *arguments)

        watched = None

        def watch_runner(*_: Any) -> None:
            nonlocal watched
            if (runner := self._layer.runner) is not watched:
                name = "_forward_impl" if hasattr(runner, "_forward_impl") else "forward_impl"
                observe(runner, name, before=entered, after=left, always=forget)
                watched = runner

        if self.gate is not None:
            observe(self.gate, "forward", after=gated)
        observe(self.router, "select_experts", after=routed)
        watch_runner()
        observe(self._layer, "_replace_quant_method", after=watch_runner)  # 0.18 makes a new one
