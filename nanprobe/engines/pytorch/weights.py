"""Finds a model's non-finite parameters and buffers, and tells since when they have been so."""

import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from nanprobe.engines.pytorch import state, values
from nanprobe.engines.pytorch.plan import ancestors

_OF_EVERY_MODULE = vars(nn.Module()).keys()


class Weight(NamedTuple):
    name: str
    owner: str  # its module's path
    noun: str  # parameter or buffer
    tensor: Tensor
    held: Tensor  # as the module has it


class _Seen(NamedTuple):
    """A buffer as a step found it."""

    tensor: weakref.ref[Tensor]
    version: int | None
    is_finite: bool
    copy: Tensor | None


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._were_bad = {each.name for each in self.all() if not values.is_finite(each.tensor)}
        self._owners: list[tuple[str, nn.Module]] = []  # of buffers
        self._seen: dict[str, _Seen] = {}

    def all(self) -> Iterator[Weight]:
        """Yield every float tensor that a module holds, a tied one once for each of its names."""
        for path, module in self._model.named_modules():
            yield from _floats(path, "parameter", module._parameters.items())
            yield from _buffers(path, module)

    def begin_step(self, *, finds_new_owners: bool) -> None:
        """Scan the buffers that were written to. A module may keep its state in them."""
        if finds_new_owners:
            self._owners = [x for x in self._model.named_modules() if any(_buffers(*x))]
        for each in (each for owner in self._owners for each in _buffers(*owner)):
            if self.has_changed(each):
                copy, is_finite = state.small_copy(each.tensor), values.is_finite(each.tensor)
                held = each.held
                self._seen[each.name] = _Seen(weakref.ref(held), _version(held), is_finite, copy)

    def has_changed(self, buffer: Weight) -> bool:
        """Whether it may have been written to since the step began."""
        seen, version = self._seen.get(buffer.name), _version(buffer.held)
        is_same = seen and seen.tensor() is buffer.held and seen.version == version
        return not is_same or version is None

    def is_spoilt_now(self, each: Weight) -> bool:
        """Whether a bad buffer is not known to have been so when the step began."""
        seen = self._seen.get(each.name)
        return each.noun == "buffer" and self.has_changed(each) and (not seen or seen.is_finite)

    def earlier(self) -> state.Earlier:
        """Give what each buffer that this step wrote to held before."""
        buffers = (each for owner in self._owners for each in _buffers(*owner))
        seen = ((x, self._seen.get(x.name)) for x in buffers if self.has_changed(x))
        return {values.memory_of(x.tensor): was.copy for x, was in seen if was and was.is_finite}

    def bad_inside(self, path: str, ran: Container[str]) -> list[Weight]:
        """List the bad weights that a module's own code may have read.

        An inner module that `ran` answers for its own. One that did not may have had its weights
        used directly, as `nn.MultiheadAttention` does with its `out_proj`.
        """

        def is_read(owner: str) -> bool:
            return next((x for x in (owner, *ancestors(owner)) if x == path or x in ran), 0) == path

        return self._bad(x for x in self.all() if is_read(x.owner) and not self.is_spoilt_now(x))

    def in_memory(self, memory: values.Memory) -> list[Weight]:
        """List the bad weights that lie there. Several may share one storage."""
        return self._bad(each for each in self.all() if values.memory_of(each.tensor) == memory)

    def gone_bad(self, noun: str) -> list[Weight]:
        """List the parameters, or the buffers, that are bad and were not when tracing began."""
        return self._bad(x for x in self.all() if x.noun == noun and x.name not in self._were_bad)

    @staticmethod
    def _bad(weights: Iterator[Weight]) -> list[Weight]:
        return [each for each in weights if not values.is_finite(each.tensor)]


def count_distinct(weights: Iterable[Weight]) -> int:
    return len({id(each.held) for each in weights})


def _buffers(path: str, module: nn.Module) -> Iterator[Weight]:
    """Yield a module's buffers. A tensor in a plain attribute counts as one, also in a list."""
    yield from _floats(path, "buffer", module._buffers.items())
    own = [item for item in vars(module).items() if item[0] not in _OF_EVERY_MODULE]
    for name, value in own:
        if type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            own += [(f"{name}[{key!r}]", x) for key, x in items if isinstance(x, Tensor | tuple)]
    yield from _floats(path, "buffer", own)


def _floats(path: str, noun: str, items: Iterable[tuple[str, Any]]) -> Iterator[Weight]:
    for name, value in items:
        is_kind = isinstance(value, Tensor) and (noun == "parameter" or type(value) is Tensor)
        if is_kind and (tensor := values.dense(value)) is not None and tensor.numel():
            yield Weight(f"{path}.{name}".lstrip("."), path, noun, tensor, value)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
