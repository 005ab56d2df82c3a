"""The healthy path on a CPU: the largest sign-masked bits of a tensor.

Masking the sign would write a temporary. Instead the bits are read twice: as signed integers their
maximum is the largest positive value, and as unsigned ones the largest negative value. NumPy does
both, since torch has no unsigned maximum and costs several times as much on a small tensor.
"""

import numpy as np
import torch

from nanprobe.numerics.formats import FLOATS, magnitudes

_PIECE_BYTES = 2 << 20  # the second reading finds a piece of this size in the CPU's cache
_SMALL_BYTES = 32 << 10  # up to here, argmax wins by starting faster than max
_HAS_AMINMAX = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = {1: (torch.int8, np.uint8), 2: (torch.int16, np.uint16), 4: (torch.int32, np.uint32)}
# For the formats with a plain sign bit: both integer types, that bit, and the bits of -inf.
_READINGS = {
    dtype: (*_INTEGERS[form.width], form.sign, form.sign | form.limit if form.has_inf else None)
    for dtype, form in FLOATS.items()
    if form.width in _INTEGERS and not (form.unsigned or form.negative_zero_is_nan)
}


def peak(tensor: torch.Tensor, *, allow_mask: bool) -> int:
    """Compute `magnitudes(tensor).max()` without a temporary."""
    size = tensor.nbytes
    if size > _PIECE_BYTES:
        if tensor.dtype in _HAS_AMINMAX and tensor.is_contiguous():
            # As fast for each thread, and it uses all of torch's. But it loses a NaN's bits.
            top = peak(torch.stack(tensor.detach().aminmax()), allow_mask=False)
            if top < FLOATS[tensor.dtype].limit:
                return top
        rows = tensor.shape[0]
        pieces = tensor.split(max(1, _PIECE_BYTES * rows // size)) if rows > 1 else [tensor[0]]
        return max(peak(piece, allow_mask=allow_mask) for piece in pieces)
    if reading := _READINGS.get(tensor.dtype):
        signed_type, unsigned_type, sign, minus_inf = reading
        signed = tensor.view(signed_type).numpy()
        unsigned = signed.view(unsigned_type)
        if size <= _SMALL_BYTES:
            positive, negative = signed.item(signed.argmax()), unsigned.item(unsigned.argmax())
        else:
            positive, negative = int(signed.max()), int(unsigned.max())
        if not (allow_mask and negative == minus_inf):  # which hides the other negative values
            return int(max(positive, negative - sign))
    return int(magnitudes(tensor, allow_mask=allow_mask).max())
