"""Hooks that torch.compile traces into the model's graph.

They are plain objects held by the modules, and what is traced has no try block, no log and no look
at a tensor's values, since any of those would break the graph. A cached graph finds the ledger
again by its path from the model, so that path must be the same at every start.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nanprobe.errors import log_failure
from nanprobe.tracer.site import Site


class Held:
    """Carries tensors from one hook to a later one. It is empty again when the graph ends."""

    def __init__(self) -> None:
        self.items: list[Any] = []

    def put(self, *item: Any) -> None:
        self.items.clear()
        self.items.append(item)

    def take(self, *otherwise: Any) -> Any:
        return self.items.pop() if self.items else otherwise


class GemmWatcher:
    """Stands in for a linear layer's `quant_method.apply`, which runs before any all-reduce."""

    def __init__(self, layer: nn.Module) -> None:
        method: Any = layer.quant_method
        self.apply: Callable[..., Any] = method.apply
        method.apply = self
        self.site: Site | None = None  # probed with the result
        self.held = Held()
        self.holds_input = False
        self.norm: NormWatcher | None = None  # if the input came from it, its own is held instead
        # For a layer that may get only some of the batch's rows: where so many of them start.
        self.first_row: Callable[[int], int] | None = None

    def __call__(self, layer: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        output = self.apply(layer, x, *args, **kwargs)
        _guarded(self._watch, output, x)
        return output

    def _watch(self, output: Any, x: Any) -> None:
        residual = None if self.norm is None else self.norm.source_of(x)
        if residual is not None:
            self.held.put(_by_token(residual), 1)
        elif self.holds_input and isinstance(x, Tensor):
            self.held.put(_by_token(x), 0)
        if self.site is None or not isinstance(output, Tensor):
            return
        (given, is_residual), output, first = self.held.take(None, 0), _by_token(output), 0
        if self.first_row is not None:
            # A compiled probe has one first row for all sizes. The site is reported as not running.
            if torch.compiler.is_dynamo_compiling():
                return
            first = self.first_row(len(output))
        self.site.probe({"output": output, "input": given}, first, [is_residual])


class NormWatcher:
    """Remembers a norm's input, which stands for its output: one is bad only if the other is."""

    def __init__(self, norm: nn.Module) -> None:
        self.held = Held()
        for name in ("forward", "forward_fused"):  # the second also quantises, where a norm has it
            if hasattr(norm, name):
                setattr(norm, name, _NormCall(getattr(norm, name), self.held))

    def source_of(self, x: Any) -> Tensor | None:
        """Return the norm's input if `x` came from its latest call, and otherwise None."""
        results, source = self.held.take((), None)
        for result in results:
            if result is x and isinstance(source, Tensor):
                return source
        return None


class _NormCall:
    def __init__(self, method: Callable[..., Any], held: Held) -> None:
        self.method, self.held = method, held

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.method(*args, **kwargs)
        # An add-and-norm returns the sum last, and may have overwritten its inputs.
        if isinstance(result, tuple):
            self.held.put(result[:-1], result[-1])
        elif args:
            self.held.put((result,), args[0])
        return result


class ForwardWatcher:
    """Stands in for a module's `forward`.

    A registered hook would do, but its key in the module is a process-wide counter, which any
    other library's hooks shift between one start and the next.
    """

    def __init__(self, module: nn.Module) -> None:
        self.forward: Callable[..., Any] = module.forward
        module.forward = self
        self.site: Site | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.forward(*args, **kwargs)
        _guarded(self._watch, result, args[0] if args else None)
        return result

    def _watch(self, result: Any, given: Any) -> None:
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
    """Run a watcher and log its errors. Compiled code keeps only the op, which has its own
    guard."""
    if torch.compiler.is_dynamo_compiling():
        watch(result, given)
        return
    try:
        watch(result, given)
    except Exception:
        log_failure("a hook on a dense layer")


def _by_token(tensor: Tensor) -> Tensor:
    """Drop the batch axis of size 1 that the Transformers backend puts in front."""
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() == 2
