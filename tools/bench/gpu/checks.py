"""Holds the Triton kernels on a device against the PyTorch ones on the CPU, before any timing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bench.gpu.graphs import graphed, tabled
from nanprobe.device import layout
from nanprobe.device.arena import drain
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import HostLink
from nanprobe.device.operands import OperandTable
from nanprobe.device.selftest import self_test
from nanprobe.incident import Role
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.operations.dense import MODULE
from nanprobe.operations.spec import Keep, Operand, Scan
from nanprobe.tracer.site import Site

_PAGE = 16
_OPERANDS = OperandTable(
    [
        Operand("output", Role.OUTPUT, Keep.HEADS, Scan.FINITE),
        Operand("logits", Role.OUTPUT, Keep.ROWS, Scan.CANDIDATES),
        Operand("input", Role.INPUT, Keep.ROWS, Scan.FINITE),
        Operand("null_block", Role.CACHE, Keep.WHOLE, Scan.HAZARD),
        Operand("cache", Role.CACHE, Keep.PAGES),
        Operand("table", Role.INDEX, Keep.TABLE),
        Operand("lengths", Role.INDEX, Keep.LENGTHS),
        Operand("starts", Role.INDEX, Keep.QUERY_STARTS),
    ]
)


@dataclass(frozen=True)
class _Case:
    name: str
    tensors: dict[str, Tensor] = field(repr=False)
    arena_bytes: int = 64 << 20
    ticket: int = 0


def run(device: torch.device) -> int:
    """Returns the number of checks. Raises at the first that fails."""
    link, is_real = HostLink(device), device.type != "cpu"
    for holds in (False, True):
        self_test(link, "triton", holds=holds)
        self_test(link, "triton", lambda run, values: graphed(lambda: run(values)), holds=holds)
    host = HostLink(torch.device("cpu"))
    # Only a GPU runs many programs at once, and only there can a repeat differ.
    cases = list(_cases(*((1000, 2048) if is_real else (4, 64))))
    for case in cases:
        expected = _outcome(case, "torch", host)
        ways = [False] if "logits" in case.tensors else [False, True]  # those are never held
        for holds in ways * (10 if is_real else 1):
            found = _outcome(case, "triton", link, holds=holds)
            names = sorted(expected.keys() | found.keys())
            if wrong := [name for name in names if not _same(found.get(name), expected.get(name))]:
                who = "the held scan leaves" if holds else "the kernels leave"
                raise RuntimeError(f"{who} another {', '.join(wrong)} for {case.name}")
    return len(cases) + 4


def _cases(rows: int, columns: int) -> Iterator[_Case]:
    torch.manual_seed(0)
    clean = torch.rand(rows, columns + 16) + 0.5
    bad = clean.clone()
    bad[1::3, columns - 1] = bad[-1] = torch.nan  # the last row is padding
    for dtype in FLOATS:
        yield _Case(f"bad {dtype}", {"output": bad.to(dtype), "input": clean.to(dtype)})
    for name, memory in (("healthy", clean.bfloat16()), ("bad", bad.bfloat16())):
        yield _Case(f"{name} rows with gaps", {"output": memory[:, :columns]})
        yield _Case(f"{name} short rows", {"output": memory[:256, columns - 64 : columns]})
        yield _Case(f"{name} unaligned rows", {"output": memory[:, 3:]})
        yield _Case(f"{name} transposed rows", {"output": memory.T.contiguous().T})
        yield _Case(f"a ticket on {name} rows", {"output": memory}, ticket=1)
    logits = torch.full((4, columns * 80 + 16), -torch.inf)
    logits[0, -1] = logits[2, 0] = -1
    yield _Case("an empty row of logits", {"logits": logits})

    output, cache = torch.rand(4, 8, 64), torch.rand(40, _PAGE, 576).bfloat16()
    output[1, 5, 0] = cache[0, 0, 0] = torch.inf
    table = torch.tensor([[5, 6, 0], [9, -7, 30], [1 << 30, 3, 4], [0, 0, 0]], dtype=torch.int32)
    paged = {"output": output, "null_block": cache[:1], "cache": cache, "table": table}
    paged |= {"lengths": torch.tensor([20, 1 << 40, 40, 0]), "starts": torch.arange(5)}
    yield _Case("pages with bad block ids", paged)
    yield _Case("pages that do not fit", paged, arena_bytes=48 << 10)


def _outcome(
    case: _Case, kernels: str, link: HostLink, *, holds: bool = False
) -> dict[str, Tensor]:
    """The ledger after a step of two launches, and what was copied."""
    tensors = {name: _moved(each, link.device) for name, each in case.tensors.items()}
    rows = len(next(iter(tensors.values())))
    buffers = Buffers(link.device, kernels, 2, [rows] * layout.SPACES, case.arena_bytes)
    page = buffers.ledger.cpu().clone()
    buffers.set_flags([layout.WANTED, 0], page, page.numpy())

    def probe_twice() -> None:
        for index in range(2):
            site = Site("", MODULE, "", operands=_OPERANDS, page_size=_PAGE)
            site.bind(index, buffers)
            site.probe(tensors)

    launch = tabled(probe_twice, buffers) if holds else probe_twice
    buffers.begin(1, 1, [rows - 1] * layout.SPACES, ticket=case.ticket)
    launch()
    outcome = {"ledger": (ledger := buffers.ledger.cpu())}
    if ledger[layout.SNAPSHOT] or ledger[layout.REDEEMED]:
        kept = drain(buffers.arena, link, _OPERANDS).tensors
        outcome |= {name: as_integers(saved.tensor) for name, saved in kept.items()}
    return outcome


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """With its strides and its offset."""
    memory = tensor.untyped_storage().to(device=device)
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _same(left: Tensor | None, right: Tensor | None) -> bool:
    return left is not None and right is not None and torch.equal(left, right)
