"""Watches a method at which vLLM breaks a CUDA graph, to run it eagerly between two pieces."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from nanprobe.engines.common.patching import Observer, observe


class Carried(threading.local):
    """A tensor from the piece before a break, which the observers need and the method lacks.

    The code that sets it runs only at capture. So it travels as one more argument of the break,
    and is set again at each replay. The caller must hold the tensor until the break has run.
    """

    tensor: Tensor | None = None


def observe_break(
    target: object,
    name: str,
    *,
    before: Observer | None = None,
    after: Observer | None = None,
    always: Callable[[], None] | None = None,
    carried: Carried | None = None,
) -> None:
    """Like `observe`, but the observers run in every step in which the method does.

    vLLM replays the function under its decorator, so a plain wrapper would run only at capture.
    Here the wrapper is the break. The method's own decorator then finds no capture to break.
    """
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture

    observe(target, name, before=before, after=after, always=always)
    observed, slot = getattr(target, name), carried or Carried()

    @eager_break_during_capture
    def resume(tensor: Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
        slot.tensor = tensor
        try:
            return observed(*args, **kwargs)
        finally:
            slot.tensor = None

    setattr(target, name, lambda *args, **kwargs: resume(slot.tensor, *args, **kwargs))
