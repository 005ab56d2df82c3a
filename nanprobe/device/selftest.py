"""Plants a NaN in scratch memory, and checks that the probe reports exactly that."""

from collections.abc import Callable

import torch

from nanprobe.device import layout, ops
from nanprobe.device.arena import drain
from nanprobe.device.ledger import Buffers, read_hits
from nanprobe.device.link import HostLink
from nanprobe.device.operands import OperandTable
from nanprobe.device.table import Table, describe
from nanprobe.errors import NanprobeError
from nanprobe.incident import Role
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.spec import Operand, Scan

Forward = Callable[[torch.Tensor], torch.Tensor]
_TABLE = OperandTable([Operand("output", Role.OUTPUT, scan=Scan.FINITE)])
_ROWS, _LIVE, _BAD_ROW = 4, 3, 1


class SelfTestError(NanprobeError):
    """The probe does not work on this device."""


def self_test(
    link: HostLink,
    kernels: str,
    prepare: Callable[[Forward, torch.Tensor], Callable[[], object]] | None = None,
    *,
    holds: bool = False,
) -> None:
    """Check that the probe finds a planted NaN. This also compiles the kernels.

    It waits for the device, so it is for start-up only. `prepare` may compile the forward or
    capture it in a graph, and returns the function that runs it. With `holds`, the operands are
    scanned from a table, whose kernels are then the ones to be compiled.
    """
    buffers = Buffers(link.device, kernels, 2, [_ROWS] * layout.SPACES, 1 << 16)
    ledger, arena, chosen = buffers.ledger, buffers.arena, buffers.kernels
    codes = [_TABLE.codes["output"]]

    def call(site: int) -> list[int]:
        return [site, layout.TOKENS, 0, 0, 0]

    def forward(values: torch.Tensor) -> torch.Tensor:
        for site in range(2):  # the second site is a victim, and must not be blamed
            values = values * 2
            ops.watch(ledger, arena, [values], codes, call(site), chosen)
        return values

    values = torch.ones(_ROWS, 256, dtype=torch.bfloat16, device=link.device)
    values[_LIVE:] = torch.nan  # padding
    outputs = [values.clone(), values.clone()]
    held = [describe([each], codes, call(at), arena.nbytes)[0] for at, each in enumerate(outputs)]
    table = Table(buffers, held)

    def forward_held(values: torch.Tensor) -> torch.Tensor:
        for output in outputs:
            values = torch.mul(values, 2, out=output)
        table.scan(held)
        return values

    try:  # no row is live yet
        if holds:
            table.scan(held)
            table.fill()
        else:
            ops.watch_or_raise(ledger, arena, [values], codes, call(0), chosen)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise SelfTestError(f"The self-test failed: the probe does not launch. {cause}") from error
    tested = forward_held if holds else forward
    run = prepare(tested, values) if prepare else lambda: tested(values)

    buffers.begin(1, 1, [_LIVE] * layout.SPACES)
    run()
    if read_hits(ledger.cpu().numpy()):
        raise SelfTestError("The self-test failed: the probe reported a NaN in a padding row.")

    values[_BAD_ROW, 77] = torch.nan
    buffers.begin(2, 1, [_LIVE] * layout.SPACES)
    run()
    hits = [
        (hit.site, hit.rows.tolist(), hit.generation) for hit in read_hits(ledger.cpu().numpy())
    ]
    if hits != [(0, [_BAD_ROW], 1)]:
        raise SelfTestError(f"The self-test failed: a planted NaN gave the hits {hits}.")

    kept, expected = drain(arena, link, _TABLE).tensors["output"].tensor, (values * 2).cpu()
    # Compilers differ in which NaN they produce.
    if not torch.equal(*(as_integers(each.nan_to_num(-1)) for each in (kept, expected))):
        raise SelfTestError("The self-test failed: the arena does not hold the planted operand.")
