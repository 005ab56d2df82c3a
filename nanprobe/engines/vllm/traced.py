"""Hooks that torch.compile traces into the model's graph.

They are plain objects held by the modules, and what is traced has no try block, no log and no look
at a tensor's values, since any of those would break the graph. A cached graph finds the ledger
again by its path from the model, so that path must be the same at every start.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanprobe.errors import log_failure
from nanprobe.tracer.site import Site


class Held:
    """Carries a tensor from one hook to a later one. It is empty again when the graph ends."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def put(self, tensor: Tensor) -> None:
        self.tensors.clear()
        self.tensors.append(_by_token(tensor))

    def take(self) -> Tensor | None:
        return self.tensors.pop() if self.tensors else None


class GemmWatcher:
    """Stands in for a linear layer's `quant_method.apply`, which runs before any all-reduce."""

    def __init__(self, layer: Any) -> None:
        self.apply: Callable[..., Any] = layer.quant_method.apply
        layer.quant_method.apply = self
        self.site: Site | None = None  # probed with the result
        self.held = Held()
        self.holds_input = False

    def __call__(self, layer: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        output = self.apply(layer, x, *args, **kwargs)
        _guarded(self._watch, output, x)
        return output

    def _watch(self, output: Any, x: Any) -> None:
        if self.holds_input and isinstance(x, Tensor):
            self.held.put(x)
        if self.site is not None and isinstance(output, Tensor):
            self.site.probe({"output": _by_token(output), "input": self.held.take()})


class ForwardWatcher:
    """Stands in for a module's `forward`.

    A registered hook would do, but its key in the module is a process-wide counter, which any
    other library's hooks shift between one start and the next.
    """

    def __init__(self, module: Any) -> None:
        self.forward: Callable[..., Any] = module.forward
        module.forward = self
        self.site: Site | None = None
        self.residual_to: Held | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.forward(*args, **kwargs)
        _guarded(self._watch, result, args[0] if args else None)
        return result

    def _watch(self, result: Any, given: Any) -> None:
        if self.residual_to is not None and isinstance(result, tuple):
            self.residual_to.put(result[1])
        if self.site is not None:
            output = result[0] if isinstance(result, tuple) else result
            # An add-and-norm may overwrite its inputs, and vLLM refuses a graph that reads them
            # afterwards. Their sum, which it returns, stands in for them.
            if isinstance(result, tuple) and len(result) > 1 and _is_activation(result[1]):
                given = result[1]
            if _is_activation(output):
                self.site.probe(
                    {"output": output, "input": given if _is_activation(given) else None}
                )


def _guarded(watch: Callable[[Any, Any], None], result: Any, given: Any) -> None:
    """Once compiled, only the op is left, and that has a guard of its own."""
    if torch.compiler.is_dynamo_compiling():
        watch(result, given)
        return
    try:
        watch(result, given)
    except Exception:
        log_failure("a hook on a dense layer")


def _by_token(tensor: Tensor) -> Tensor:
    """The Transformers backend puts a batch axis of size 1 in front."""
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() == 2
