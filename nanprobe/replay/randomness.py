"""Replaces a snapshot's values with random ones, which a script can make again from their seeds."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.numerics.strides import span_bytes
from nanprobe.operations import operation_of
from nanprobe.operations.common import standalone
from nanprobe.operations.common.aliasing import buffers
from nanprobe.operations.common.call import Noise
from nanprobe.operations.common.reference import fitting

RANDOM_ID = "-random"  # ends the id of a case that `minimize --random` wrote
_QUANTILES = 32
_SAMPLE = 4099  # a prime, so that a stride through a matrix meets every column


def with_random_operands(snapshot: Snapshot) -> Snapshot:
    """Replace every tensor but the weights and the batch's structure. The layouts stay.

    The gaps are replaced too, since they hold other operands' data.
    """
    tensors = dict(snapshot.tensors)
    for _, _, flat, offsets in streams(snapshot):
        for name, offset in offsets.items():
            old = tensors[name].tensor
            view = flat.as_strided(old.shape, old.stride(), offset)
            tensors[name] = replace(tensors[name], tensor=view)
    return operation_of(snapshot).replay.randomize(replace(snapshot, tensors=tensors))


def streams(snapshot: Snapshot) -> Iterator[tuple[Noise, int, Tensor, dict[str, int]]]:
    """Yield each buffer's generator, seed and random values, and where its operands start."""
    operation = operation_of(snapshot)
    inputs, outputs = {}, []
    for name, saved in snapshot.tensors.items():
        if saved.role == Role.OUTPUT:  # apart, or a call in place would again lose its input
            outputs += buffers({name: saved.tensor})
        elif saved.role != Role.WEIGHT and not operation.operand(name).is_structure:
            inputs[name] = saved.tensor
    for buffer in (*buffers(inputs), *outputs):
        name, dtype = min(buffer.offsets), buffer.flat.dtype
        plain = standalone.noise if dtype in FLOATS else _zeros
        noise, seed = operation.replay.noise_for(snapshot, name) or plain, _seed_of(name)
        yield noise, seed, noise(seed, len(buffer.flat), dtype), buffer.offsets


def _zeros(_: int, count: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(count, dtype=dtype)


def seeded(snapshot: Snapshot) -> Snapshot:
    """Make the weights random too, so that seeds and a few numbers describe the whole call.

    Each weight is drawn from its own quantiles. Whatever its format and layout, that gives valid
    codes and scales, of the sizes that the other scales expect.
    """
    case = _with_plain_noise(snapshot)
    tensors = dict(case.tensors)
    for name, saved in _weights(case).items():
        flat = _flat(saved)
        sample = flat[torch.arange(_SAMPLE) * len(flat) // _SAMPLE].sort().values
        table = sample[(2 * torch.arange(_QUANTILES) + 1) * _SAMPLE // (2 * _QUANTILES)]
        values = standalone.drawn([_seed_of(name)], len(flat), table).view(saved.tensor.dtype)
        view = values.as_strided(saved.tensor.shape, saved.tensor.stride())
        tensors[name] = replace(saved, tensor=view)
    return replace(case, tensors=tensors)


def drawn_weights(record: Record, snapshot: Snapshot) -> dict[str, tuple[int, Tensor]] | None:
    """Give each weight's seed and quantiles, or None unless `seeded` made this snapshot.

    Every operand is made again and compared, so a name alone never passes for "no user data".
    """
    if not record.id.endswith(RANDOM_ID):
        return None
    with contextlib.suppress(UnavailableError), fitting():
        again, found = _with_plain_noise(snapshot), {}
        for name, saved in snapshot.tensors.items():
            if saved.role != Role.OUTPUT and not is_same(saved.tensor, again.tensors[name].tensor):
                return None
        for name, saved in _weights(snapshot).items():
            flat, seed = _flat(saved), _seed_of(name)
            choices = standalone.drawn([seed], len(flat), torch.arange(_QUANTILES))
            table = flat.new_zeros(_QUANTILES).scatter_(0, choices, flat)
            if not torch.equal(table[choices], flat):
                return None
            found[name] = seed, table
        return found if again.scalars == snapshot.scalars else None
    return None


def is_same(left: Tensor, right: Tensor) -> bool:
    return torch.equal(span_bytes(left), span_bytes(right))


def _with_plain_noise(snapshot: Snapshot) -> Snapshot:
    return operation_of(snapshot).replay.simplify(with_random_operands(snapshot))


def _weights(snapshot: Snapshot) -> dict[str, Saved]:
    """List the weights that are drawn. A list of integers is a map, as of a rank's experts."""
    return {
        name: saved
        for name, saved in snapshot.with_role(Role.WEIGHT).items()
        if len(_flat(saved)) > _QUANTILES
        and (saved.tensor.dtype in FLOATS or saved.tensor.ndim > 1)
    }


def _flat(saved: Saved) -> Tensor:
    return span_bytes(saved.tensor).view(as_integers(saved.tensor).dtype)


def _seed_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) % 1_000_000
