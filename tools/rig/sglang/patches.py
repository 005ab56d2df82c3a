"""Patches a module as soon as it is imported, before another can copy its names."""

from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

Patch = Callable[[Any], None]


def on_import(*modules: str) -> Callable[[Patch], None]:
    """Give each name that the module has in SGLang or in its fork."""

    def register(patch: Patch) -> None:
        for module in modules:
            register_post_import_hook(patch, module)

    return register


def replace(module: str, **values: Any) -> None:
    """A name with a double underscore is that of a class, and then of its attribute."""

    def patch(imported: Any) -> None:
        for name, value in values.items():
            owner, _, attribute = name.rpartition("__")
            setattr(getattr(imported, owner) if owner else imported, attribute, value)

    on_import(module)(patch)


def nothing(*_: Any, **__: Any) -> None:
    pass
