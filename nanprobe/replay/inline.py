"""Spells a call's tensors in Python, for a script that has no file of operands."""

import base64
import itertools
import textwrap
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.operations.common import standalone
from nanprobe.operations.common.call import Noise
from nanprobe.replay.randomness import is_same, streams

_READABLE = 12  # integers in a list
_LINE = 300  # a report cuts a line at 400


@dataclass(frozen=True)
class _Random:
    """An operand, as a view of a stream of random values."""

    noise: Noise
    seed: int
    stream: Tensor
    start: int
    like: Tensor

    @property
    def tensor(self) -> Tensor:
        return self.stream.as_strided(self.like.shape, self.like.stride(), self.start)

    @property
    def stream_text(self) -> str:
        return f"{self.noise.__name__}({self.seed}, {len(self.stream)}, {self.stream.dtype})"

    @property
    def text(self) -> str:
        shape, strides = [*self.like.shape], [*self.like.stride()]
        return f"{self.stream_text}.as_strided({shape}, {strides}, {self.start})"


class Speller:
    """Turns tensors into expressions that give the very same bytes."""

    def __init__(self, snapshot: Snapshot, weights: dict[str, tuple[int, Tensor]]) -> None:
        self._tensors = {name: saved.tensor for name, saved in snapshot.tensors.items()}
        self._random = [
            _Random(noise, seed, values, start, self._tensors[name])
            for noise, seed, values, offsets in streams(snapshot)
            for name, start in offsets.items()
        ]
        self._weights = weights
        self._packed: dict[str, int] = {}
        self.functions: list[Callable[..., Any]] = []  # those that the expressions call

    def operand(self, flat: Tensor, parts: int) -> str:
        """Spell an operand's memory, which may be that of several experts."""
        if not as_integers(flat).any():
            return f"torch.zeros({len(flat)}, dtype={flat.dtype})"
        return self._noise(flat) or self._drawn(flat, parts) or self.literal(flat)

    def literal(self, tensor: Tensor) -> str:
        if tensor.dtype not in FLOATS and tensor.numel() <= _READABLE:
            return f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
        data = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        text = base64.b64encode(zlib.compress(data.numpy().tobytes())).decode()
        place = self._packed.setdefault(text, len(self._packed))
        self.functions.append(standalone.unpacked)
        return f"unpacked(PACKED[{place}], {tensor.dtype}, {[*tensor.shape]})"

    def packed(self) -> str:
        """Give the definition of what the literals refer to."""
        texts = ("\n".join(f'    "{x}"' for x in textwrap.wrap(t, _LINE)) for t in self._packed)
        return "PACKED = [\n" + "".join(f"{each},\n" for each in texts) + "]\n"

    def _noise(self, flat: Tensor) -> str | None:
        """Find it as a random operand's memory, as a packed copy of one, or as two side by side."""
        views = [each for each in self._random if each.stream.dtype == flat.dtype]
        for view in views:
            if is_same(view.stream[view.start :][: len(flat)], flat):
                is_whole = len(flat) == len(view.stream)
                part = "" if is_whole else f"[{view.start}:{view.start + len(flat)}]"
                self.functions.append(view.noise)
                return view.stream_text + part
        for parts in (*zip(views), *itertools.permutations(views, 2)):
            tensors = [as_integers(each.tensor) for each in parts]
            fits = len({each.shape[:-1] for each in tensors}) == 1
            fits &= sum(each.numel() for each in tensors) == len(flat)
            if fits and is_same(torch.cat(tensors, -1).flatten(), flat):
                self.functions += [each.noise for each in parts]
                return f"torch.cat([{', '.join(each.text for each in parts)}], -1).flatten()"
        return None

    def _drawn(self, flat: Tensor, parts: int) -> str | None:
        found = []
        for part in flat.view(parts, -1):
            same = (each for name, each in self._weights.items() if self._holds(name, part))
            if (weight := next(same, None)) is None:
                return None
            found.append(weight)
        seeds, tables = zip(*found, strict=True)
        self.functions.append(standalone.drawn)
        return f"drawn({[*seeds]}, {len(flat) // parts}, {self.literal(torch.stack(tables))})"

    def _holds(self, name: str, part: Tensor) -> bool:
        return self._tensors[name].dtype == part.dtype and is_same(self._tensors[name], part)
