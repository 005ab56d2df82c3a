"""Closes the gaps between Triton's interpreter and compiled Triton that vLLM's kernels meet."""

import ast
import copy
import inspect
import math
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner


def install() -> None:
    interpreter.ASTTransformer.visit_For = _visit_for
    # In the interpreter libdevice's functions return None. vLLM's NaN counter calls this one.
    libdevice.isnan = lambda x: x != x
    libdevice.log1p = lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype)  # and 0.27's sampler this
    # A GPU does not warn about arithmetic on NaN or Inf.
    np.seterr(all="ignore")
    _let_argmax_take_all_nan()
    _compute_in_bfloat16()
    _look_up_aliases_late()
    _size_grids_from_tensors()
    # Nothing can be timed here. The largest tile wins, since each program costs the interpreter.
    Autotuner._bench = lambda *_, config, **__: [-math.prod(config.kwargs.values())] * 3
    patch_language_once_per_launch()


def _compute_in_bfloat16() -> None:
    """The interpreter holds bfloat16 as integers, does integer arithmetic on it, and truncates."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(value: Any) -> Any:
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(value: Any) -> Any:
        rounded = torch.tensor(value.data).to(torch.bfloat16)
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def cast_properly(self: Any, source: Any, dtype: Any) -> Any:
        source = widened(source)
        return narrowed(source) if dtype.scalar == tl.bfloat16 else cast(self, source, dtype)

    def binary_properly(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, widened(left), widened(right), operation)
        is_narrow = left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return narrowed(result) if is_narrow else result

    builder.cast_impl, builder.binary_op = cast_properly, binary_properly
    builder.get_bf16 = lambda self, value: narrowed(self.get_fp32(value))
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def _look_up_aliases_late() -> None:
    """The interpreter replaces `tl.exp` at each launch, which a module's `exp = tl.exp` misses."""
    patch_language = interpreter._patch_lang

    def late(name: str) -> Any:
        return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)

    def patch(fn: Any) -> Any:
        for alias, value in list(fn.__globals__.items()):
            if isinstance(value, FunctionType) and tl.core.is_builtin(value):
                fn.__globals__[alias] = late(value.__name__)
        return patch_language(fn)

    interpreter._patch_lang = patch


def _size_grids_from_tensors() -> None:
    """A grid's function gets tensors and may replace them. The interpreter would give pointers."""
    launch = interpreter.GridExecutor.__call__

    def sized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not callable(self.grid):
            return launch(self, *args, **kwargs)
        own = {name: value for name, value in kwargs.items() if name in self.arg_names}
        arguments, fixed = inspect.getcallargs(self.fn, *args, **own), copy.copy(self)
        fixed.grid = self.grid(arguments)
        return launch(fixed, **arguments)

    interpreter.GridExecutor.__call__ = sized


def _let_argmax_take_all_nan() -> None:
    """NumPy raises on a block of nothing but NaN, which a large vocabulary makes of a bad row."""
    min_max = interpreter.ReduceOps.min_max

    def first_if_all_nan(values: Any, **axes: Any) -> Any:
        return np.argmax(np.where(np.isnan(values), -np.inf, values), **axes)

    def tolerant(self: Any, input: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        if idx_reduce_op is np.nanargmax and (input.handle.data != input.handle.data).any():
            idx_reduce_op = first_if_all_nan
        return min_max(self, input, val_reduce_op, idx_reduce_op)

    interpreter.ReduceOps.min_max = tolerant


def patch_language_once_per_launch() -> None:
    """The interpreter repeats this on every call of a device function, for 40% of a step."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    # What gets patched depends only on the globals of the function's module.
    patched_modules: set[str] = set()

    def patch_once(fn: Any) -> Any:
        if fn.__module__ in patched_modules:
            return None
        patched_modules.add(fn.__module__)
        return patch_language(fn)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _visit_for(transformer: Any, loop: ast.For) -> ast.For:
    """Makes the loop variable a tensor, as the compiler does. The interpreter leaves an int."""
    if isinstance(loop.target, ast.Name) and "static_range" not in ast.unparse(loop.iter):
        # The interpreter turns the right-hand side of every assignment into a tensor.
        rebind = ast.parse(f"{loop.target.id} = {loop.target.id}").body[0]
        for node in ast.walk(rebind):
            ast.copy_location(node, loop)
        loop.body.insert(0, rebind)
    transformer.generic_visit(loop)
    return loop
