"""Launches the Triton kernels. Each has one variant, so nothing compiles while serving."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
import triton

from nanprobe.device import layout
from nanprobe.device.kernels.entry import SHARE_WORDS, begin_kernel, probe_kernel
from nanprobe.device.kernels.scan import GATHERED, TILE_BYTES
from nanprobe.device.kernels.states import scan_states_after, scan_states_before
from nanprobe.device.kernels.words import TAG
from nanprobe.device.launch import arrange, describe, has_contiguous_rows, split_map

__all__ = ["begin", "probe", "scan_states_after", "scan_states_before"]

INTERPRETED = not isinstance(probe_kernel, triton.JITFunction)
# One wave on an H100 or a B200, and few enough that one atomic each costs nothing.
GPU_PROGRAMS = 640
_MAX_PROGRAMS = 4 if INTERPRETED else GPU_PROGRAMS
# Left alone, ptxas gives the cold path over 200 registers, and an SM holds two programs. At this
# cap it holds five, and only the cold path spills. Triton's AMD backend has no such option.
NVIDIA_OPTIONS = {"maxnreg": 96}
_OPTIONS = {} if torch.version.hip else NVIDIA_OPTIONS
_TAG: int = TAG.value
_NO_SHARES = (_TAG,) * SHARE_WORDS.value * layout.MAX_SCANS
_NO_OPERANDS = (_TAG,) * layout.OPERAND_WORDS * layout.MAX_OPERANDS

Words = tuple[int, ...]


def begin(ledger: torch.Tensor, words: Sequence[int]) -> None:
    with torch.cuda.device_of(ledger):  # Triton launches on the current device
        begin_kernel[(1,)](ledger, _tagged(words), layout.FINGERPRINT)


def probe(
    ledger: torch.Tensor,
    arena: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    codes: Sequence[int],
    call: Sequence[int],
) -> None:
    tensors, codes, places = split_map(tensors, codes)
    launch = arrange(tensors, codes)
    programs = 0
    shares: Words = ()
    operands: Words = ()
    for position, (tensor, code) in enumerate(zip(launch.tensors, launch.codes, strict=True)):
        if places is not None and tensor is tensors[0]:
            kind, geometry, share, count = _mapped_constants(code, tensor, places)
            offset = len(tensor)
        else:
            kind, geometry, share, count = _constants(
                code, tensor.dtype, tensor.shape, tensor.stride()
            )
            offset = int(tensor.storage_offset())
        operands += (tensor.data_ptr() << 1 | _TAG, *kind, offset << 1 | _TAG, *geometry)
        if position < launch.scans:
            shares += share
            programs = max(programs, count)
    grid = (programs + 1, max(launch.scans, 1))  # the extra program notes that the site ran
    with torch.cuda.device_of(ledger):
        probe_kernel[grid](
            ledger,
            arena,
            _tagged(launch.call_words(call, arena.nbytes)),
            shares + _NO_SHARES[len(shares) :],
            operands + _NO_OPERANDS[len(operands) :],
            layout.FINGERPRINT,
            **_OPTIONS,
        )


@functools.lru_cache(maxsize=1024)
def _constants(
    code: int, dtype: torch.dtype, shape: Words, strides: Words
) -> tuple[Words, Words, Words, int]:
    """An operand's words that are the same at any address, and the programs that scan it."""
    meta, limit, geometry = describe(code, dtype, shape, strides)
    columns = math.prod(shape[1:])
    share, hop = _share(shape, strides, dtype.itemsize, is_packed=bool(meta & layout.PACKED))
    programs = -(-shape[0] * columns // share)
    hop *= not meta & layout.MAPPED  # whose shares are no runs
    return _tagged([meta, limit]), _tagged(geometry), _tagged([columns, share, hop]), programs


def _mapped_constants(
    code: int, slots: torch.Tensor, places: torch.Tensor
) -> tuple[Words, Words, Words, int]:
    (rows, choices), width = places.shape, slots.shape[1]
    shape, strides = (rows, choices, width), (choices * width, width, 1)
    kind, geometry, share, count = _constants(code | layout.MAPPED, slots.dtype, shape, strides)
    return kind, (*geometry[:-1], places.data_ptr() << 1 | _TAG), share, count


def _share(shape: Words, strides: Words, width: int, *, is_packed: bool) -> tuple[int, int]:
    """One program's elements, and the bytes to the next one's, or 0 unless they are whole vectors.

    A share is a multiple of what a program loads at once. So one row of activations is one
    program's single round trip, and 8,192 of them fill the device.
    """
    rows, columns = shape[0], max(1, math.prod(shape[1:]))
    has_gaps = rows > 1 and strides[0] != columns
    has_vectors = has_contiguous_rows(shape, strides) and width <= 4 and columns * width % 16 == 0
    unit = TILE_BYTES.value // width
    if has_vectors and has_gaps and rows <= _MAX_PROGRAMS and columns <= unit:
        return columns, strides[0] * width * (strides[0] * width % 16 == 0)
    if not (is_packed or (has_vectors and not has_gaps)):
        unit = GATHERED.value
    elif has_gaps:
        unit = min(unit, columns)  # a load ends where its row does
    share = unit * max(1, -(-rows * columns // (unit * _MAX_PROGRAMS)))
    return share, share * width * (has_vectors and not has_gaps)


def _tagged(words: Iterable[int]) -> Words:
    """The tag flips its bits, since a negative word has the upper one set already."""
    return tuple([word << 1 ^ _TAG for word in words])
