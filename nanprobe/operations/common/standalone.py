"""Runs a prepared call. `replay --script` copies these functions, so they use only torch."""

import torch


def find_device() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def find_device_for_triton() -> torch.device | None:
    """Find a device for a Triton kernel, which the interpreter can also run on a CPU."""
    import os

    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    return torch.accelerator.current_accelerator(check_available=True)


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
    memory = torch.empty(elements * dtype.itemsize + 256, dtype=torch.uint8, device=device)
    span = memory[(address_mod_256 - memory.data_ptr()) % 256 :][: len(memory) - 256]
    tensor = span.view(dtype).as_strided(shape, strides)
    if name not in stored:  # an output: NaN until the kernel writes it
        span.fill_(0xFF)
    elif f"{name}.ids" in stored:  # pages or experts, each at its original index
        bits = tensor.view(stored[name].dtype)
        bits[stored[f"{name}.blank_ids"]] = 0
        bits[stored[f"{name}.ids"]] = stored[name].to(device)
    else:
        span.copy_(stored[name])
    return tensor


def is_non_finite(values: torch.Tensor) -> torch.Tensor:
    """Flag the rows that hold NaN or Inf."""
    return ~values.flatten(1).float().isfinite().all(1)


def has_no_candidate(logits: torch.Tensor) -> torch.Tensor:
    """Flag the rows whose largest logit is not finite. Any other -Inf is only a mask."""
    return ~logits.amax(1).isfinite()


def disagrees(values: torch.Tensor, expected: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Flag the rows in which some head is further from `expected` than the tolerance allows."""
    values = values[..., : expected.shape[-1]].float().reshape(len(values), -1, expected.shape[-1])
    expected = expected.reshape(values.shape)
    sizes = expected.norm(dim=2)
    sizes = sizes.maximum(0.25 * sizes.square().mean(1, keepdim=True).sqrt())
    return ~torch.le((values - expected).norm(dim=2), tolerance * sizes).all(1)
