"""Runs a prepared call. `replay --script` copies these functions, so each stands alone."""

from typing import Any

import torch


def find_device() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def find_device_for_triton() -> torch.device | None:
    """Find a device for a Triton kernel, which the interpreter can also run on a CPU."""
    import os

    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    return torch.accelerator.current_accelerator(check_available=True)


def chosen_build(**builds: Any) -> Any:
    import os
    from importlib.util import find_spec

    name = os.environ.get("KERNEL_FROM") or ("vllm" if find_spec("vllm") else "upstream")
    if name not in builds:
        raise ValueError(f"KERNEL_FROM must be vllm or upstream, and not {name}")
    print(f"running {builds[name].__name__}, as for KERNEL_FROM={name}")
    return builds[name]


def place(
    stored: dict[str, torch.Tensor],
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    shape: list[int],
    strides: list[int],
    address_mod_256: int,
) -> torch.Tensor:
    """Put an operand on the device, with its original strides, alignment and gap bytes."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.zeros(elements * dtype.itemsize + 256, dtype=torch.uint8, device=device)
    span = memory[(address_mod_256 - memory.data_ptr()) % 256 :][: len(memory) - 256]
    tensor = span.view(dtype).as_strided(shape, strides)
    if name not in stored:  # an output: NaN until the kernel writes it
        span.fill_(0xFF)
    elif f"{name}.ids" in stored:  # pages or experts, each at its original index, among zeros
        bits, ids = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")), stored[f"{name}.ids"]
        bits[ids] = stored[name].view(bits.dtype).view(len(ids), *shape[1:]).to(device)
    else:
        span.copy_(stored[name].view(torch.uint8))
    return tensor


def is_non_finite(values: torch.Tensor) -> torch.Tensor:
    """Flag the rows that hold NaN or Inf."""
    return ~values.flatten(1).float().isfinite().all(1)


def has_no_candidate(logits: torch.Tensor) -> torch.Tensor:
    """Flag the rows whose largest logit is not finite. Any other -Inf is only a mask."""
    return ~logits.amax(1).isfinite()


def disagreements(stored: dict[str, torch.Tensor], name: str, values: torch.Tensor) -> list[str]:
    """Hold each vector, such as a head's, against the reference's."""
    expected, rows = stored[f"{name}.expected"], stored[f"{name}.rows"]
    distances = (values.reshape(expected.shape).double() - expected).norm(dim=2)
    wrong = rows[~(distances <= stored[f"{name}.allowed"]).all(1)].tolist()
    return [f"{name} is finite, but is not the reference's in rows {wrong[:16]}"] if wrong else []


def unmasked(logits: torch.Tensor, tokens: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Pick these tokens. One that either side masks agrees, since rounding decides on top-p."""
    logits, expected = logits.gather(1, tokens), expected[:, 0].float()
    return logits.where(logits.isfinite() & (expected != 0), expected)


def projected(vectors: torch.Tensor, count: int) -> torch.Tensor:
    """Project vectors on `count` random directions, which keeps the distances between them."""
    directions = noise(0, vectors.shape[-1] * count, torch.float32).view(-1, count)
    return torch.div(vectors @ directions, count**0.5)


def noise(seed: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    from numpy.random import RandomState  # torch's values for a seed depend on the CPU

    return torch.from_numpy(RandomState(seed).standard_normal(count)).float().to(dtype)


def drawn(seeds: list[int], count: int, tables: torch.Tensor) -> torch.Tensor:
    """Make a weight for each seed, of `count` values from its row of `tables`."""
    from numpy.random import RandomState

    pairs = zip(map(RandomState, seeds), tables.view(len(seeds), -1), strict=True)
    return torch.cat([row[random.randint(len(row), size=count)] for random, row in pairs])


def unpacked(text: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    import base64
    import zlib

    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=dtype).view(shape)
