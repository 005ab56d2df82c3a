"""Runs a module's operations again, without running its Python again.

A forward may count, print, log or fill a cache, and none of that may happen twice. Dynamo reads
bytecode without running it, and gives the tensor operations as a graph. That graph runs on copies,
and the call is abandoned before Dynamo would apply the side effects that it saw. Code that it
cannot read whole is not run at all.
"""

import contextlib
import copy
import inspect
import linecache
import random
import re
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

from nanprobe.engines.pytorch import values
from nanprobe.engines.pytorch.calls import Call
from nanprobe.engines.pytorch.origins import Made, Origin, Origins, Place
from nanprobe.engines.pytorch.state import Earlier

_MOST_MODULES = 128  # reading more would take Dynamo minutes
_MOST_NODES = 4000  # likewise, as for a loop over the tokens, which it unrolls
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class CannotRerunError(Exception):
    """The message completes "The call could not be run again, because"."""


class _FinishedError(Exception):
    def __init__(self, origin: Origin | None, first: Made | None) -> None:
        self.origins = origin, first


class _TooLong(BaseException):
    """Dynamo would take any ordinary exception for the user's, or wrap it."""


class _Answer(nn.Module):
    """Stands for a child, and gives what that returned."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.results = [result]

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.results[0]


def rerun(
    call: Call, earlier: Earlier, inner_calls: Sequence[tuple[nn.Module, Any]]
) -> Origin | None:
    """Find the origin of what is bad in a call's result. Give None if nothing is bad this time.

    If a child cannot be read, such as a loop over experts, the children's results stand for them.
    """
    module = call.watched.module
    try:
        origin, first = _read_and_run(module, call, earlier)
    except CannotRerunError:
        answers = {
            name: _Answer(results[0])
            for name, child in module.named_children()
            if len(results := [result for each, result in inner_calls if each is child]) == 1
        }
        if not answers:
            raise
        alone = copy.copy(module)
        vars(alone)["_modules"] = {**module._modules, **answers}
        origin, first = _read_and_run(alone, call, earlier)
        origin = first or origin  # since a later child's result is bad whatever it is given
    if isinstance(origin, Made) and not origin.place.file:
        frames = _forward_of(module)
        return replace(origin, place=Place.of(frames, origin.place.modules))
    return origin


def _forward_of(module: nn.Module) -> list[tuple[str, int]]:
    """Stand in for the frames of torch's own modules, which Dynamo drops. Most have one line."""
    if not (code := getattr(inspect.unwrap(type(module).forward), "__code__", None)):
        return []
    file, start = code.co_filename, code.co_firstlineno
    first = min((line for *_, line in code.co_lines() if line and line > start), default=start)
    return [(file, first if linecache.getline(file, first).split()[:1] == ["return"] else start)]


def _read_and_run(
    module: nn.Module, call: Call, earlier: Earlier
) -> tuple[Origin | None, Made | None]:
    """Give the origin of the result's bad values, and the first operation that made any."""
    if sum(1 for _ in module.modules()) > _MOST_MODULES:
        raise CannotRerunError("the module is too large")

    def backend(graph: fx.GraphModule, _: Any) -> Callable[..., None]:
        direct = {values.memory_of(x.value) for _, x in call.arguments() if not x.is_in_object}
        return lambda *inputs: _run(graph, inputs, earlier, direct - earlier.keys())

    # Dynamo keeps what it compiles on the code object, so a new one leaves nothing behind.
    fresh = types.FunctionType(_call.__code__.replace(), globals())
    # Dynamo turns this check off for the whole process, and itself draws Python's random numbers.
    validates, chance = Distribution._validate_args, random.getstate()
    statistics = torch._dynamo.utils.counters["stats"]
    graphs = statistics["unique_graphs"]  # by which `attach` tells that the user compiles
    try:
        # Dynamo puts these calls off until after the graph, and so they are never made.
        put_off = torch._dynamo.config.patch(reorderable_logging_functions={print, warnings.warn})
        with put_off, _bounded(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            compiled = torch.compile(fresh, backend=backend, fullgraph=True, dynamic=False)
            compiled(module, call.args, call.kwargs, torch.zeros((), device="cpu"))
    except _FinishedError as finished:
        return finished.origins
    except CannotRerunError:
        raise
    except _TooLong:
        raise CannotRerunError("it has too many operations") from None
    except Exception as error:
        raise CannotRerunError("its Python cannot be told apart from its side effects") from error
    finally:
        Distribution.set_default_validate_args(validates)
        random.setstate(chance)
        statistics["unique_graphs"] = graphs
    raise CannotRerunError("torch.compile is turned off")


def _bounded() -> contextlib.AbstractContextManager[Any]:
    """Stop Dynamo when its graph grows too long. It has no limit of its own."""
    create, thread = fx.Graph.create_node, threading.get_ident()

    def create_node(graph: fx.Graph, *args: Any, **kwargs: Any) -> fx.Node:
        if len(graph.nodes) >= _MOST_NODES and threading.get_ident() == thread:
            raise _TooLong
        return create(graph, *args, **kwargs)

    return mock.patch.object(fx.Graph, "create_node", create_node)


def _call(module: nn.Module, args: Any, kwargs: Any, zero: Tensor) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None
    # With no graph at all, Dynamo would go straight on to the side effects.
    return zero + 1, module(*args, **kwargs)


class _GraphOrigins(Origins):
    node: fx.Node

    def __init__(self) -> None:
        super().__init__()
        self.guarded: dict[values.Memory, str] = {}  # what no operation may write to

    def place(self) -> Place:
        frames = _FRAME.findall(self.node.meta.get("stack_trace") or "")
        # Dynamo names each module by its id, with a count of its calls after an @.
        keys = (key.partition("@")[0] for key in self.node.meta.get("nn_module_stack", ()))
        return Place.of(
            [(file, int(line)) for file, line in reversed(frames)],
            [int(key) for key in keys if key.isdigit()][::-1],
        )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Another library's operation may do anything, such as wait for the other ranks.
        if func.namespace not in ("aten", "prim", "prims") or func is torch.ops.aten._print.default:
            raise CannotRerunError(f"it calls {func}, which may have side effects")
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        targets = [
            (given | (kwargs or {})).get(x.name) for x in func._schema.arguments if x.is_write
        ]
        for target in tree_leaves(targets):
            if isinstance(target, Tensor) and values.memory_of(target) in self.guarded:
                raise CannotRerunError(f"it overwrites {self.guarded[values.memory_of(target)]}")
        return super().__torch_dispatch__(func, types, args, kwargs)


def _run(
    graph: fx.GraphModule, inputs: tuple[Any, ...], earlier: Earlier, direct: set[values.Memory]
) -> None:
    """Run the graph on copies. `direct` is the memory of the call's own tensor arguments."""
    for node in graph.graph.nodes:
        if node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator):
            raise CannotRerunError(f"it calls {node.target}, which may have side effects")
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    if any(each.is_floating_point() and values.dense(each) is None for each in tensors):
        raise CannotRerunError("it works on a tensor that cannot be scanned")
    origins = _GraphOrigins()

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, nn.Parameter):  # it may be too large to copy
            origins.guarded[values.memory_of(value)] = "its own parameters"
            return value
        twin = value.clone()
        if (original := values.dense(value)) is None or not original.numel():
            return twin
        if (memory := values.memory_of(original)) in earlier:
            was = earlier[memory]  # without that, the first run's damage is at least taken out
            if was is None or was.shape != twin.shape:
                return twin.nan_to_num_(0, 0, 0)
            return twin.copy_(was)
        if memory in direct:  # if the graph writes to it, then so did the first run
            origins.guarded[values.memory_of(twin)] = "its own input"
        origins.stand_in(twin, original)
        return twin

    class Interpreter(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            origins.node = n
            return super().run_node(n)

    interpreter, copies = Interpreter(graph), [*map(copied, inputs)]
    interpreter.extra_traceback = False
    with keeping_global_state({each.device for each in tensors}), origins:
        results = interpreter.run(*copies)
    found = [origin for x in values.floats_in(results) if (origin := origins.origin_of(x.value))]
    faults = [each for each in found if not each.is_mask]
    raise _FinishedError(
        next(iter(faults), origins.first) or next(iter(found), None), origins.first
    )


def keeping_global_state(devices: set[torch.device]) -> contextlib.ExitStack:
    """Restore the random generators, and autocast, which a graph that fails may leave changed."""
    stack = contextlib.ExitStack()
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        if device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        kind = device.type
        stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
    return stack
