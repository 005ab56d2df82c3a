"""The norms before a quantised block.

vLLM fuses such a norm with the quantiser after it, so no probe may read the norm's output. The
block's site takes the norm's input instead, and then has the norm's weights too.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nanprobe.engines.common import formulas
from nanprobe.engines.common.compiled_hooks import NormWatcher
from nanprobe.engines.vllm.weights import linears
from nanprobe.incident.snapshot import Snapshot
from nanprobe.tracer.site import Site


class Norms:
    """The watched norms of one model. Which of them feeds a block shows only when it runs."""

    VALUE = "input_is"  # the probe's value: that norm's number, or 0

    def __init__(self) -> None:
        self.watcher = NormWatcher()
        self._described: list[dict[str, Any]] = []
        self._has_norms: dict[nn.Module, bool] = {}

    def watch(self, layer: nn.Module | None) -> bool:
        """Watch a decoder layer's own norms, and say whether it has any."""
        if layer is None:
            return False
        if layer not in self._has_norms:
            norms = {name: each for name, each in layer.named_children() if _is_norm(each)}
            for name, norm in norms.items():
                self._described.append((formulas.describe(norm) or {}) | {"path": name})
                self.watcher.add(norm)
            if norms:
                self.watcher.forget_after(layer)
            self._has_norms[layer] = bool(norms)
        return self._has_norms[layer]

    def name_input(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        """Note if this call's input is the residual. At some sizes a model bypasses its norm."""
        scalars = dict(snapshot.scalars)
        if number := scalars.pop(self.VALUE):
            scalars |= {self.VALUE: "residual", "norm": self._described[number - 1]}
        return site, replace(snapshot, scalars=scalars)

    def weights(self, layer: nn.Module | None, snapshot: Snapshot) -> dict[str, Tensor]:
        if layer is None or not (norm := snapshot.scalars.get("norm")):
            return {}
        return linears.parameters(layer.get_submodule(norm["path"]), norm["path"])


def _is_norm(module: nn.Module) -> bool:
    """Norms have no base class in common."""
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)
