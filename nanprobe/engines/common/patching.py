"""Wrappers that watch a call and can never change it.

The call's result and exceptions pass through untouched. An observer's exceptions are logged.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nanprobe.errors import log_failure

Observer = Callable[..., None]


def observe(
    target: object,
    name: str,
    *,
    before: Observer | None = None,
    after: Observer | None = None,
    always: Callable[[], None] | None = None,
) -> None:
    """Wrap a function. `before` gets its arguments, and `after` its result and then its arguments.

    Observers name their parameters as the engine does, since it may pass any of them by keyword.
    Raises AttributeError if the engine has no such function.
    """
    original = getattr(target, name)
    what = f"the wrapper of {name}"

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Some platforms compile through what is an opaque op on a GPU. Tracing an observer could
        # break the graph, so it stays out, and its site is reported as not running.
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        # One helper for these three would add a call to each, and a step has dozens.
        if before:
            try:
                before(*args, **kwargs)
            except Exception:
                log_failure(what)
        try:
            result = original(*args, **kwargs)
            if after:
                try:
                    after(result, *args, **kwargs)
                except Exception:
                    log_failure(what)
            return result
        finally:
            if always:
                try:
                    always()
                except Exception:
                    log_failure(what)

    setattr(target, name, wrapper)
