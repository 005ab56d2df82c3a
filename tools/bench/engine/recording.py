"""Records the calls that pass through the plugin's wrappers in a step, and plays them again.

In playback vLLM's own functions only return what they returned before. So what is left is
nanprobe's code, on vLLM's real objects, and a step takes microseconds instead of seconds.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

from nanprobe import errors
from nanprobe.engines.common import patching


@dataclass
class _Call:
    wrapper: Callable[..., Any]
    cell: CellType  # in which the wrapper holds vLLM's function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inner: list["_Call"] = field(default_factory=list)
    result: Any = None
    state: Any = None  # the runner's afterwards, which observers read

    def find(self, name: str) -> "_Call | None":
        found = (call.find(name) for call in self.inner)
        return self if self.wrapper.__name__ == name else next(filter(None, found), None)


class Step:
    def __init__(self, runner: Any, calls: list[_Call]) -> None:
        self._runner, self._calls = runner, calls
        self._players = {
            is_traced: [self._player(call, is_traced) for call in calls]
            for is_traced in (False, True)
        }

    @property
    def batch(self) -> Any:
        return next(filter(None, (call.find("prepare_inputs") for call in self._calls))).result

    def play(self, is_traced: bool) -> None:
        """Untraced, it goes through the same motions without the wrappers."""
        for play in self._players[is_traced]:
            play()

    def _player(self, call: _Call, is_traced: bool) -> Callable[[], None]:
        inner = [self._player(each, is_traced) for each in call.inner]

        def stand_in(*_: Any, **__: Any) -> Any:
            for each in inner:
                each()
            self._runner.execute_model_state = call.state
            return call.result

        target = call.wrapper if is_traced else stand_in

        def play() -> None:
            real, call.cell.cell_contents = call.cell.cell_contents, stand_in
            target(*call.args, **call.kwargs)
            call.cell.cell_contents = real

        return play


def last_step(runner: Any, serve: Callable[[], None]) -> Step:
    calls = record_calls(runner, serve)
    start, stop = (
        max(at for at, call in enumerate(calls) if call.find(name))
        for name in ("prepare_inputs", "sample_tokens")
    )
    return Step(runner, calls[start : stop + 1])


def require_no_failure() -> None:
    if errors._logged:
        raise RuntimeError(f"these failed, and so took no time: {errors._logged}")


def record_calls(
    runner: Any, serve: Callable[[], object], is_wanted: Callable[[Any], bool] = lambda _: True
) -> list[_Call]:
    """The outermost calls of the wanted wrappers. Each holds those that it led to."""
    calls: list[_Call] = []
    open_calls = [calls]

    def recorder(wrapper: Any, cell: CellType) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            open_calls[-1].append(call := _Call(wrapper, cell, args, kwargs))
            open_calls.append(call.inner)
            call.result = wrapper.__wrapped__(*args, **kwargs)
            call.state = runner.execute_model_state
            open_calls.pop()
            return call.result

        return record

    cells = {wrapper: _cell_of(wrapper) for wrapper in filter(is_wanted, _wrappers())}
    for wrapper, cell in cells.items():
        cell.cell_contents = recorder(wrapper, cell)
    try:
        serve()
    finally:
        for wrapper, cell in cells.items():
            cell.cell_contents = wrapper.__wrapped__
    return calls


def _wrappers() -> list[Any]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # vLLM hides all that start-up made from the collector
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    ours = (each for each in functions if each.__code__.co_filename == patching.__file__)
    found = [each for each in ours if hasattr(each, "__wrapped__")]
    if was_frozen:
        gc.freeze()
    return found


def _cell_of(wrapper: Any) -> CellType:
    cell: CellType = wrapper.__closure__[wrapper.__code__.co_freevars.index("original")]
    return cell
