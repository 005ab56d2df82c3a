"""Puts a stand-in behind the signature of the function or operator that it replaces."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from rig import graphs
from rig.inside.older.signatures import ADDED_SINCE
from rig.leaves.injection import Call, Injector, Site

StandIn = Callable[..., Any]


class Binder:
    """Makes leaves. A call that the real kernel would refuse fails here too.

    So does one that sets a parameter which the stand-in neither reads nor lists in `ignore`:
    a silent wrong answer would be worse.
    """

    def __init__(self, injector: Injector, current_site: Callable[[], Site]) -> None:
        self.injector = injector
        self._current_site = current_site
        # A library takes its kernels away again when it is collected.
        self._libraries: list[torch.library.Library] = []

    def function(
        self, real: Callable[..., Any], leaf: str, stand_in: StandIn, ignore: Collection[str] = ()
    ) -> Callable[..., Any]:
        """Returns a replacement for the Python function `real`."""
        return functools.wraps(real)(self._bind(inspect.signature(real), leaf, stand_in, ignore))

    def operator(
        self, overload: Any, leaf: str, stand_in: StandIn, ignore: Collection[str] = ()
    ) -> None:
        """Gives one of the C extension's operators a CPU kernel."""
        library = torch.library.Library(overload.namespace, "IMPL")
        library.impl(overload, self._bind(_signature_of(overload), leaf, stand_in, ignore), "CPU")
        self._libraries.append(library)

    def _bind(
        self, real: inspect.Signature, leaf: str, stand_in: StandIn, ignore: Collection[str]
    ) -> Callable[..., Any]:
        wanted = list(inspect.signature(stand_in).parameters.values())[1:]
        known = {name for parameter in wanted for name in _names(parameter)} | set(ignore)
        absent = ADDED_SINCE.get(leaf, {})
        if missing := known - real.parameters.keys() - absent.keys():
            raise TypeError(f"the real {leaf} kernel has no parameters {sorted(missing)}")

        def execute(site: Site, arguments: Mapping[str, Any]) -> Any:
            def body(call: Call) -> Any:
                given = {**absent, **arguments}
                return stand_in(call, *(_value(parameter, given) for parameter in wanted))

            return self.injector.run(leaf, site, arguments, body)

        def entry(*args: Any, **kwargs: Any) -> Any:
            bound = real.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                if name not in known and not _is_unset(value, real.parameters[name].default):
                    raise NotImplementedError(f"the rig's {leaf} kernel does not support {name}")
            bound.apply_defaults()
            return graphs.launch(f"leaf::{leaf}", execute, self._current_site(), bound.arguments)

        return entry


def _names(parameter: inspect.Parameter) -> list[str]:
    """A parameter typed as a dataclass takes one real argument for each of its fields."""
    if dataclasses.is_dataclass(parameter.annotation):
        return [field.name for field in dataclasses.fields(parameter.annotation)]
    return [parameter.name]


def _value(parameter: inspect.Parameter, arguments: Mapping[str, Any]) -> Any:
    group: Any = parameter.annotation
    if isinstance(group, type) and dataclasses.is_dataclass(group):
        return group(*(arguments[name] for name in _names(parameter)))
    return arguments[parameter.name]


def _is_unset(value: Any, default: Any) -> bool:
    if value is None or isinstance(value, torch.Tensor):
        return value is None
    return bool(value == default or (value is False and default is not True))


def _signature_of(overload: Any) -> inspect.Signature:
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                argument.name,
                parameter.KEYWORD_ONLY if argument.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else parameter.empty,
            )
            for argument in overload._schema.arguments
        ]
    )
