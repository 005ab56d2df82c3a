"""Spells a call's tensors in Python, for a script that has no file of operands."""

import base64
import textwrap
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.operations.common import standalone
from nanprobe.replay.randomness import is_same, streams

_READABLE = 12  # integers in a list
_LINE = 300  # a report cuts a line at 400


class Speller:
    """Turns tensors into expressions that give the very same bytes."""

    def __init__(self, snapshot: Snapshot, weights: dict[str, tuple[int, Tensor]]) -> None:
        self._tensors = {name: saved.tensor for name, saved in snapshot.tensors.items()}
        self._streams, self._weights = list(streams(snapshot)), weights
        self._packed: list[str] = []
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
        self._packed.append(base64.b64encode(zlib.compress(data.numpy().tobytes())).decode())
        self.functions.append(standalone.unpacked)
        return f"unpacked(PACKED[{len(self._packed) - 1}], {tensor.dtype}, {[*tensor.shape]})"

    def packed(self) -> str:
        """Give the definition of what the literals refer to."""
        texts = ("\n".join(f'    "{x}"' for x in textwrap.wrap(t, _LINE)) for t in self._packed)
        return "PACKED = [\n" + "".join(f"{each},\n" for each in texts) + "]\n"

    def _noise(self, flat: Tensor) -> str | None:
        for noise, seed, values, offsets in self._streams:
            if values.dtype != flat.dtype:
                continue
            for name, start in offsets.items():
                shape, strides = [*self._tensors[name].shape], [*self._tensors[name].stride()]
                stop, view = start + len(flat), values.as_strided(shape, strides, start)
                if is_same(values[start:stop], flat):
                    part = "" if len(flat) == len(values) else f"[{start}:{stop}]"
                elif view.numel() == len(flat) and is_same(as_integers(view).contiguous(), flat):
                    part = f".as_strided({shape}, {strides}, {start}).contiguous().flatten()"
                else:
                    continue
                self.functions.append(noise)
                return f"{noise.__name__}({seed}, {len(values)}, {values.dtype}){part}"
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
