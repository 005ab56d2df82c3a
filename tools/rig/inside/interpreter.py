"""Closes the gaps between Triton's interpreter and compiled Triton that vLLM's kernels meet."""

import ast
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


def install() -> None:
    interpreter.ASTTransformer.visit_For = _visit_for
    # In the interpreter libdevice's functions return None. vLLM's NaN counter calls this one.
    libdevice.isnan = lambda x: x != x
    libdevice.log1p = lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype)  # and 0.27's sampler this
    # A GPU does not warn about arithmetic on NaN or Inf.
    np.seterr(all="ignore")
    _let_argmax_take_all_nan()
    patch_language_once_per_launch()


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
