"""The two custom ops: `begin` before each forward, and `probe` at each site.

Both declare that they mutate nanprobe's own buffers, and nothing else. The compiler deletes an
op that only reads, and an op with an effect token breaks vLLM's compile cache. Neither changes
state on the host, so each is the same whether it is called or replayed from a graph.
"""

import functools
import importlib
import threading
from types import ModuleType
from typing import Any

import torch

from nanprobe.device import layout
from nanprobe.errors import SettingsError, log, log_failure

_MODULES = {"torch": "nanprobe.device.cpu", "triton": "nanprobe.device.kernels"}


class _TokenRows(threading.local):
    """The row space that a probe of TOKENS uses. A draft's later passes have a row a request.

    Compiled code has the space as a constant, so only the op's body can switch it.
    """

    space = layout.TOKENS


token_rows = _TokenRows()


def choose_kernels(setting: str, device: torch.device) -> str:
    """Resolve the `kernels` setting for a device."""
    on_cpu = device.type == "cpu"
    kernels = setting if setting != "auto" else "torch" if on_cpu else "triton"
    wrong = f"The setting kernels cannot be {setting!r} on {device.type}"
    if kernels == "torch":
        if not on_cpu:
            raise SettingsError(f"{wrong}: torch's run on a CPU only. Use auto or triton.")
        return kernels
    try:
        interpreted = implementation(kernels).INTERPRETED
    except ImportError as error:
        raise SettingsError(f"{wrong}: {error}. Install Triton, or run on a CPU.") from error
    if on_cpu and not interpreted:
        raise SettingsError(f"{wrong} without TRITON_INTERPRET=1. Set that, or use auto or torch.")
    if interpreted and not on_cpu:
        raise SettingsError(f"{wrong} with TRITON_INTERPRET=1. Unset that variable.")
    return kernels


@functools.cache
def implementation(kernels: str) -> ModuleType:
    return importlib.import_module(_MODULES[kernels])


def _begin(ledger: torch.Tensor, words: list[int], kernels: str) -> None:
    implementation(kernels).begin(ledger, words)


def probe_or_raise(
    ledger: torch.Tensor,
    arena: torch.Tensor,
    tensors: list[torch.Tensor],
    codes: list[int],
    call: list[int],
    kernels: str,
) -> None:
    """Run the probe without its guard, for a caller that wants to know why it fails."""
    if call[layout.SPACE] == layout.TOKENS != token_rows.space:
        call = [*call[: layout.SPACE], token_rows.space, *call[layout.SPACE + 1 :]]
    # Operands reach the kernel as bare addresses, and a foreign one would kill the CUDA context.
    device = ledger.device
    here = [at for at, tensor in enumerate(tensors) if tensor.device == device]
    if len(here) < len(tensors):
        for other in {tensor.device for tensor in tensors} - {device}:
            _warn_of_foreign_operands(other, device)
        tensors, codes = [tensors[at] for at in here], [codes[at] for at in here]
    implementation(kernels).probe(ledger, arena, tensors, codes, call)


@functools.cache  # once, since it recurs at every step
def _warn_of_foreign_operands(other: torch.device, device: torch.device) -> None:
    log.warning(
        "nanprobe: a watched call has an operand on %s, and only those on %s are scanned and kept.",
        other,
        device,
    )


def _probe(*arguments: Any) -> None:
    try:
        probe_or_raise(*arguments)
    except Exception:
        # Compiled code calls this directly, so nothing above could keep it from the server.
        # The site then shows up as one that did not run.
        log_failure("a probe")


# torch.library.custom_op would be shorter, but costs several times as much on each call.
_library = torch.library.Library("nanprobe", "DEF")
_library.define("begin(Tensor(a!) ledger, int[] words, str kernels) -> ()")
_library.define(
    "probe(Tensor(a!) ledger, Tensor(b!) arena, Tensor[] tensors, int[] codes, int[] call,"
    " str kernels) -> ()",
    # The strides are evidence, and asking for others would make the compiler copy.
    tags=(torch.Tag.needs_exact_strides,),
)
for _name, _body in (("begin", _begin), ("probe", _probe)):
    _library.impl(_name, _body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nanprobe::{_name}", lambda *_: None, lib=_library)

begin = torch.ops.nanprobe.begin.default
probe = torch.ops.nanprobe.probe.default
