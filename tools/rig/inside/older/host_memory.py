"""Up to 0.27, MLA's backends ask for pinned or CUDA memory whatever the platform."""

import functools
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class OnTheHost(TorchFunctionMode):
    """Inside it, every new tensor is in ordinary memory."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def on_the_host(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with OnTheHost():
            return function(*args, **kwargs)

    return wrapper
