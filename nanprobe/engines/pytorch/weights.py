"""Finds a model's non-finite parameters and buffers, and tells which were so from the start."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from nanprobe.engines.pytorch import values
from nanprobe.engines.pytorch.plan import ancestors


class Weight(NamedTuple):
    name: str
    owner: str  # its module's path
    noun: str  # parameter or buffer
    tensor: Tensor


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._were_finite = {each.name for each in self.all() if values.is_finite(each.tensor)}

    def all(self) -> Iterator[Weight]:
        """Yield every float tensor that a module holds. A plain attribute counts as a buffer."""
        for path, module in self._model.named_modules():
            held = {
                "parameter": module._parameters,
                "buffer": dict(module._buffers.items()) | vars(module),
            }
            for noun, tensors in held.items():
                for name, value in tensors.items():
                    if (tensor := values.dense(value)) is not None and tensor.numel():
                        yield Weight(f"{path}.{name}".lstrip("."), path, noun, tensor)

    def bad_inside(self, path: str, ran: Container[str]) -> list[Weight]:
        """List the bad weights that a module's own code may have read.

        An inner module that `ran` answers for its own. One that did not may have had its weights
        used directly, as `nn.MultiheadAttention` does with its `out_proj`.
        """

        def is_read(owner: str) -> bool:
            return next((x for x in (owner, *ancestors(owner)) if x == path or x in ran), 0) == path

        return [x for x in self.all() if is_read(x.owner) and not values.is_finite(x.tensor)]

    def in_memory(self, memory: values.Memory) -> list[Weight]:
        """List the bad weights that lie there. Several may share one storage."""
        there = (each for each in self.all() if values.memory_of(each.tensor) == memory)
        return [each for each in there if not values.is_finite(each.tensor)]

    def gone_bad(self, noun: str) -> list[Weight]:
        """List the parameters, or the buffers, that were finite when tracing began and are not."""
        were_finite = (x for x in self.all() if x.noun == noun and x.name in self._were_finite)
        return [each for each in were_finite if not values.is_finite(each.tensor)]
