"""Puts hooks on modules so that no copy of a module has them, and takes them off again."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

# What pickle, copy and DataParallel call. Each looks on the instance first.
_COPIERS = ("__reduce_ex__", "__deepcopy__", "_replicate_for_data_parallel")


def has_compiled_anything() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


class Installation:
    """All that was added to one module."""

    def __init__(
        self, module: nn.Module, before: Any = None, after: Any = None, *, call: Any = None
    ) -> None:
        """Add hooks `before` and `after` it, or else a `call` to be made in place of its own."""
        self._module, self._is_removed = module, False
        self._handles: list[RemovableHandle] = []
        self._attributes: dict[str, Any] = {
            name: functools.partial(self._as_untraced, name)
            for name in _COPIERS
            if hasattr(type(module), name)
        }
        if call:
            self._attributes["_call_impl"] = call
        else:
            is_paired = before is not None
            self._handles = [
                module.register_forward_hook(after, with_kwargs=True, always_call=is_paired),
                *([module.register_forward_pre_hook(before, with_kwargs=True)] if before else []),
            ]
        if not hasattr(type(module), "__prepare_scriptable__"):
            self._attributes["__prepare_scriptable__"] = functools.partial(self._scriptable)
        for each in self._attributes.values():
            each.nanprobe_installation = self
        # Code that torch.compile made earlier does not check for new hooks. It does check for a
        # `forward` on the instance, and so is compiled again, this time with them.
        if has_compiled_anything() and "forward" not in vars(module):
            self._attributes["forward"] = module.forward
        # Another `attach` may be open on the same module.
        self._hidden = {name: vars(module)[name] for name in self._attributes.keys() & vars(module)}
        vars(module).update(self._attributes)

    def remove(self) -> None:
        self._is_removed = True
        for handle in self._handles:
            handle.remove()
        self._take_out_of(vars(self._module))

    def _take_out_of(self, state: dict[str, Any]) -> None:
        for name, added in self._attributes.items():
            if state.get(name) is added:
                del state[name]
                if (hidden := self._under(name)) is not None:
                    state[name] = hidden

    def _under(self, name: str) -> Any:
        """Give what an attribute hid, unless that was of another `attach` which has since ended."""
        hidden = self._hidden.get(name)
        owner = getattr(hidden, "nanprobe_installation", None)
        return owner._under(name) if owner and owner._is_removed else hidden

    def _scriptable(self) -> nn.Module:
        twin = copy.copy(self._module)
        vars(twin)["_modules"] = dict(twin._modules)  # since torch.jit.script replaces them in turn
        return twin

    def _as_untraced(self, name: str, *args: Any) -> Any:
        module, ours = self._module, {handle.id for handle in self._handles}
        real = vars(module)
        clean = real | {
            key: type(hooks)(item for item in hooks.items() if item[0] not in ours)
            for key, hooks in real.items()
            if key.startswith(("_forward_hooks", "_forward_pre_hooks"))
        }
        self._take_out_of(clean)
        object.__setattr__(module, "__dict__", clean)
        try:
            return getattr(module, name)(*args)
        finally:
            object.__setattr__(module, "__dict__", real)
