"""The GPU benchmark, small and on the CPU, with the rig's stand-in for CUDA graphs."""

from unittest import mock

import pytest
import torch

from bench import gpu
from bench.gpu import checks
from bench.sites import Shapes
from nanprobe.device import kernels
from rig import graphs
from tests.conftest import HAS_GPU
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the kernels are compiled on this machine")
CPU = torch.device("cpu")
SHAPES = Shapes(layers=2, hidden=64, heads=2, query_latent=32, expert_width=8, vocabulary=256)


@pytest.fixture(autouse=True)
def _graphs():
    with mock.patch.multiple(torch.cuda, **graphs.replacements()):
        yield


@pytest.mark.slow
def test_the_checks_pass_and_every_row_is_measured():
    rows = list(gpu.on(CPU, gpu.Sizes(SHAPES, (1, 3), 16, 1 << 20, seconds=0)))
    assert len(rows) == 2 + 2 * 3 + 3
    assert all(len(row.figure.samples) == 3 for row in rows[1:])
    assert 0.9 < rows[-2].beside["copied"].median <= 1
    launches = [graph.names.count("nanprobe::probe") for graph in graphs.captured[-9:]]
    # Untraced, flags, standard and light. A decode also has `inline`, and comes before a prefill.
    assert launches == [0, 0, 3, 4, 2 * SHAPES.layers + 4, 0, 0, 2 * SHAPES.layers + 4, 4]


def test_a_kernel_that_misses_an_operand_fails_the_checks():
    real = kernels.probe

    def first_only(ledger, arena, tensors, codes, call):
        real(ledger, arena, tensors[:1], codes[:1], call)

    with (
        mock.patch.object(kernels, "probe", first_only),
        pytest.raises(RuntimeError, match="another input for bad"),
    ):
        checks.run(CPU)


@pytest.mark.slow
def test_it_needs_only_torch_triton_and_numpy(pytestconfig):
    absent = ["vllm", "rig", "h5py", "safetensors", "click", "rich", "prometheus_client"]
    code = "import bench.gpu, bench.designs, bench.__main__"
    done = run_python(code, without=absent, cwd=pytestconfig.rootpath / "tools")
    assert done.returncode == 0, done.stderr
