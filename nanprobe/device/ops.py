"""The custom ops: `begin` before each forward, and `watch` at each site.

`watch` runs on the host. It launches `probe`, unless the operands are held for `scan_held`. Those
launches change nothing on the host, so each is the same whether it is called or replayed from a
graph.

All declare that they mutate nanprobe's own buffers, and nothing else. The compiler deletes an op
that only reads, and an op with an effect token breaks vLLM's compile cache.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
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


# Gets a launch's tensors, codes and call, and says whether it has taken the launch over.
Interceptor = Callable[[list[torch.Tensor], list[int], list[int]], bool]


class _Interception(threading.local):
    take: Interceptor | None = None


token_rows, _interception = _TokenRows(), _Interception()


@contextlib.contextmanager
def intercepted(take: Interceptor) -> Iterator[None]:
    """Offer each of this thread's launches to `take`."""
    before, _interception.take = _interception.take, take
    try:
        yield
    finally:
        _interception.take = before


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


def watch(*arguments: Any) -> None:
    """Scan one site's operands, now or with those of other sites. It never raises."""
    (_watch_op if torch.compiler.is_dynamo_compiling() else _watch)(*arguments)


def watch_or_raise(
    ledger: torch.Tensor,
    arena: torch.Tensor,
    tensors: list[torch.Tensor],
    codes: list[int],
    call: list[int],
    kernels: str,
) -> None:
    """Run `watch` without its guard, for a caller that wants to know why it fails."""
    if call[layout.SPACE] == layout.TOKENS != token_rows.space:
        call = [*call[: layout.SPACE], token_rows.space, *call[layout.SPACE + 1 :]]
    # Operands reach the kernel as bare addresses, and a foreign one would kill the CUDA context.
    device = ledger.device
    if others := [tensor.device for tensor in tensors if tensor.device != device]:
        for other in others:
            _warn_of_foreign_operands(other, device)
        here = [at for at, tensor in enumerate(tensors) if tensor.device == device]
        tensors, codes = [tensors[at] for at in here], [codes[at] for at in here]
    if (take := _interception.take) and take(tensors, codes, call):
        return
    # The dispatcher would double a GPU launch's cost, and only a mode that listens needs it.
    if kernels == "triton" and not torch._C._len_torch_dispatch_stack():
        implementation(kernels).probe(ledger, arena, tensors, codes, call)
    else:
        probe(ledger, arena, tensors, codes, call, kernels)


@functools.cache  # once, since it recurs at every step
def _warn_of_foreign_operands(other: torch.device, device: torch.device) -> None:
    log.warning(
        "nanprobe: a watched call has an operand on %s, and only those on %s are scanned and kept.",
        other,
        device,
    )


def _watch(*arguments: Any) -> None:
    try:
        watch_or_raise(*arguments)
    except Exception:
        # Compiled code calls this directly, so nothing above could keep it from the server.
        # The site then shows up as one that did not run.
        log_failure("a probe")


def _launch(name: str, *arguments: Any) -> None:
    getattr(implementation(arguments[-1]), name)(*arguments[:-1])


def _define(name: str, parameters: str, body: Callable[..., None] | None = None) -> Any:
    # torch.library.custom_op would be shorter, but costs several times as much on each call.
    # The strides are evidence, and asking for others would make the compiler copy.
    schema = f"{name}(Tensor(a!) ledger, {parameters}, str kernels) -> ()"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, body or (lambda *given: _launch(name, *given)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"nanprobe::{name}", lambda *_: None, lib=_library)
    return getattr(torch.ops.nanprobe, name).default


_library = torch.library.Library("nanprobe", "DEF")
_OF_A_SITE = "Tensor(b!) arena, Tensor[] tensors, int[] codes, int[] call"
_watch_op = _define("watch", _OF_A_SITE, _watch)
begin = _define("begin", "int[] words")
probe = _define("probe", _OF_A_SITE)
scan_held = _define("scan_held", "Tensor(b!) arena, Tensor(c!) table, int[] sizes")
