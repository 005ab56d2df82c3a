"""Hooks that torch.compile traces into the model's graph.

They are plain objects held by the modules, and what is traced has no try block, no log and no look
at a tensor's values, since any of those would break the graph. A cached graph finds the ledger
again by its path from the model, so that path must be the same at every start.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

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


class _GemmCall:
    """Stands in for the method of a linear layer that runs just before any all-reduce.

    That is `quant_method.apply`, or the `apply` of a LoRA layer, which also adds the adapter.
    """

    def __init__(self, layer: nn.Module) -> None:
        is_adapted = hasattr(layer, "base_layer")
        owner: Any = layer if is_adapted else layer.quant_method
        self.input_at = 0 if is_adapted else 1
        self.apply: Callable[..., Any] = owner.apply
        owner.apply = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.apply(*args, **kwargs)
        x = args[self.input_at] if len(args) > self.input_at else kwargs.get("x")
        _guarded(self._watch, output, x)
        return output

    def _watch(self, output: Any, x: Any) -> None:
        raise NotImplementedError


class GemmWatcher(_GemmCall):
    """Holds a linear layer's input, or probes its result with what is held, or does both."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.site: Site | None = None  # probed with the result
        self.held = Held()
        self.holds_input = False
        self.norms: NormWatcher | None = None  # if the input came from one, its own is held instead
        # For a layer that may get only some of the batch's rows: where so many of them start.
        self.first_row: Callable[[int], int] | None = None

    def _watch(self, output: Any, x: Any) -> None:
        residual, norm = (None, 0) if self.norms is None else self.norms.source_of(x)
        if residual is not None:
            self.held.put(_by_token(residual), norm)
        elif self.holds_input and isinstance(x, Tensor):
            self.held.put(_by_token(x), 0)
        if self.site is None or not isinstance(output, Tensor):
            return
        (given, norm), output, first = self.held.take(None, 0), _by_token(output), 0
        if self.first_row is not None:
            # A compiled probe has one first row for all sizes. The site is reported as not running.
            if torch.compiler.is_dynamo_compiling():
                return
            first = self.first_row(len(output))
        self.site.probe({"output": output, "input": given}, first, [norm])


class NormWatcher:
    """Remembers the latest norm's input, which stands for its output: one is bad if the other is.

    One watcher serves all of a model's norms, so that it never keeps more than one call alive.
    """

    def __init__(self) -> None:
        self.held = Held()
        self.count = 0

    def add(self, norm: nn.Module) -> None:
        """Watch one more norm. They are numbered from 1."""
        self.count += 1
        for name in ("forward", "forward_fused"):  # the second also quantises, where a norm has it
            if hasattr(norm, name):
                setattr(norm, name, _NormCall(getattr(norm, name), self.held, self.count))

    def forget_after(self, layer: nn.Module) -> None:
        """Drop what is held when this layer ends, or it would become an output of the graph."""
        layer.forward = _ThenForget(layer.forward, self.held)

    def source_of(self, x: Any) -> tuple[Tensor | None, int]:
        """If `x` came from the latest call, return that norm's input and its number."""
        results, source, number = self.held.take((), None, 0)
        for result in results:
            if result is x and isinstance(source, Tensor):
                return source, number
        return None, 0


class _NormCall:
    def __init__(self, method: Callable[..., Any], held: Held, number: int) -> None:
        self.method, self.held, self.number = method, held, number

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.method(*args, **kwargs)
        # An add-and-norm returns the sum last, and may have overwritten its inputs.
        if isinstance(result, tuple):
            self.held.put(result[:-1], result[-1], self.number)
        elif args:
            self.held.put((result,), args[0], self.number)
        return result


class _ThenForget:
    def __init__(self, method: Callable[..., Any], held: Held) -> None:
        self.method, self.held = method, held

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.method(*args, **kwargs)
        self.held.items.clear()
        return result


class BlockWatcher:
    """Stands in for the `forward` of a block of any make, and probes its input and its result.

    In traced code the result lies between an all-reduce and a norm, which a pass fuses. So there
    the probe takes the result of the block's closing GEMM, unless an opaque op hides that.
    """

    def __init__(self, block: nn.Module, site: Site, closing: nn.Module | None) -> None:
        self.site, self.held = site, Held()
        self.norms: NormWatcher | None = None  # as for a GemmWatcher
        self.first_row: Callable[[int], int] | None = None
        self.has_ranks = False  # whether an all-reduce may follow or end the block
        self.names = tuple(inspect.signature(block.forward).parameters)
        self.forward: Callable[..., Any] = block.forward
        block.forward = self
        if closing is not None:
            _ClosingGemm(closing, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *[kwargs[name] for name in self.names if name in kwargs]]
        _guarded(self._enter, arguments, None)
        result = self.forward(*args, **kwargs)
        _guarded(self._leave, result, arguments)
        return result

    def _enter(self, arguments: list[Any], _: None) -> None:
        # The hidden states come first, after any positions. They may be quantised already.
        rows = [each for each in arguments if _has_rows(each) or hasattr(each, "quant_key")]
        x = rows[0] if rows else None
        residual, norm = (None, 0) if self.norms is None else self.norms.source_of(x)
        # The block's own add-and-norm may overwrite them, and vLLM refuses a graph that reads on.
        is_lost = "residual" in self.names and torch.compiler.is_dynamo_compiling()
        x = residual if residual is not None else x if _has_rows(x) and not is_lost else None
        self.held.put(x, norm)

    def _leave(self, result: Any, arguments: list[Any]) -> None:
        if not self.held.items:  # the closing GEMM has probed
            return
        given, norm = self.held.take()
        output = result[0] if isinstance(result, tuple) else result
        if output is None:  # then it has filled a buffer, which comes after the hidden states
            buffers = [each for each in arguments if _has_rows(each)]
            output = buffers[-1] if buffers else None
        elif self.has_ranks and torch.compiler.is_dynamo_compiling():
            return  # and the site is reported as not running
        if _has_rows(output):
            self.probe(output, given, norm, is_result=True)

    def probe(self, output: Tensor, given: Tensor | None, norm: int, *, is_result: bool) -> None:
        output, first = _unbatched(output), 0
        given = None if given is None else _unbatched(given)
        if self.first_row is not None and torch.compiler.is_dynamo_compiling():
            # What a traced probe takes is a partial sum or a mixer's buffer, so it has every row.
            if given is not None and not statically_known_true(given.shape[0] == output.shape[0]):
                given = None
        elif self.first_row is not None:
            first = self.first_row(len(output))
            if given is not None and len(given) != len(output):  # one of the two is a shard
                given = given[first : first + len(output)] if len(given) > len(output) else None
        self.site.probe({"output": output, "input": given}, first, [norm, int(is_result)])


class _ClosingGemm(_GemmCall):
    def __init__(self, layer: nn.Module, block: BlockWatcher) -> None:
        super().__init__(layer)
        self.block = block

    def _watch(self, output: Any, x: Any) -> None:
        if torch.compiler.is_dynamo_compiling() and self.block.held.items and _has_rows(output):
            given, norm = self.block.held.take()
            self.block.probe(output, given, norm, is_result=False)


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


def _unbatched(tensor: Tensor) -> Tensor:
    """Like `_by_token`, for a tensor that may instead have several streams in each row."""
    return tensor[0] if tensor.dim() > 2 and tensor.shape[0] == 1 else tensor


def _has_rows(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() >= 2


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() == 2
