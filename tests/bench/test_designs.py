"""The design comparison, small, with its compiled kernels on the simulator."""

from unittest import mock

import pytest
import torch

from bench import designs
from bench.designs import kernels
from bench.designs.step import Sizes
from bench.sites import Shapes
from nanprobe.device import kernels as probe_kernels
from nanprobe.device import ops
from ptxsim import Simulated
from ptxsim.probe import simulate
from rig import graphs

pytestmark = [pytest.mark.no_gpu, pytest.mark.slow]
SHAPES = Shapes(layers=2, hidden=64, heads=2, query_latent=32, vocabulary=256)
SIZES = Sizes(SHAPES, batches=(3,), programs=1, weights=2, seconds=0)


class Recorded(Simulated):
    """A graph records each launch."""

    def __getitem__(self, grid):
        return graphs.as_kernel(self.function.__name__, super().__getitem__(grid))


@pytest.fixture
def compiled():
    own = {name: Recorded(vars(kernels)[name]) for name in ("neighbour", "empty")}
    with (
        simulate(90),
        mock.patch.multiple(kernels, **own),
        mock.patch.multiple(torch.cuda, **graphs.replacements()),
        mock.patch.object(ops, "choose_kernels", return_value="triton"),
    ):
        yield own


def test_every_design_launches_its_probes_and_is_measured(compiled):
    graphs.captured.clear()
    rows = list(designs.on(torch.device("cpu"), SIZES, can_overlap=True))
    assert len(rows) == len({row.measure for row in rows}) == 2 * 15
    assert all(len(row.figure.samples) == 3 for row in rows)
    # The two checks, the untraced step, and then each design.
    counts = [graph.names.count("nanprobe::probe") for graph in graphs.captured[:8]]
    assert counts == [4, 0, 0, 4, 2, 4, 4, 0]
    assert graphs.captured[7].names.count("nanprobe::scan_held") == 1
    assert {graph.names.count("neighbour") for graph in graphs.captured} == {24}
    assert all(kernel.launches for kernel in compiled.values())


def test_nothing_is_timed_if_the_probes_find_nothing(compiled):
    with (
        mock.patch.object(probe_kernels, "probe"),
        pytest.raises(RuntimeError, match=r"gave the hits \[\]"),
    ):
        next(designs.on(torch.device("cpu"), SIZES, can_overlap=False))
