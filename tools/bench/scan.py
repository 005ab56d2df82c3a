"""One probe of a prefill's hidden states on the CPU, against the cost of just reading them."""

from collections.abc import Iterator

import torch

from bench import sites
from bench.figures import Row, figure, paired, ratios, timed
from nanprobe.device import layout
from nanprobe.device.ledger import Buffers


def rows(shape: tuple[int, int] = (8192, 7168), seconds: float = 5) -> Iterator[Row]:
    tensor, site = torch.randn(shape, dtype=torch.bfloat16), sites.hidden_states()
    buffers = Buffers(tensor.device, "torch", 1, [shape[0]] * layout.SPACES, 1 << 20)
    site.bind(0, buffers)
    buffers.begin(1, 1, [shape[0]] * layout.SPACES)
    total = timed(tensor.view(torch.int64).sum)
    ours = paired({"probe": timed(lambda: site.probe({"input": tensor})), "sum": total}, seconds)
    others = {"`aminmax`": timed(tensor.aminmax)}
    others["`isfinite().all()`"] = timed(lambda: tensor.isfinite().all())
    theirs = paired({"sum": total} | others, 0)
    beside = {"the sum": figure(ours["sum"], "ms")}
    beside |= {name: ratios(theirs[name], theirs["sum"]) for name in others}
    label = f"CPU scan of {shape[0]} by {shape[1]} bf16, against an integer sum"
    yield Row(label, ratios(ours["probe"], ours["sum"]), 1.3, beside=beside)
