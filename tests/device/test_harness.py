"""The kernel tests must not race with a GPU, where a launch only queues its work."""

import pytest
import torch

from nanprobe.device import layout, ops
from tests.device.harness import Bench, same_bits, with_nan


@pytest.mark.parametrize("read", [Bench.capture, Bench.borrowed])
def test_the_arena_is_read_only_after_the_probe_has_run(monkeypatch, read):
    bench = Bench("torch", torch.device("cpu")).flag(layout.WANTED, 0, 0).begin(4, ticket=1)
    bench.buffers.arena.zero_()
    queued, launch = [], ops.probe

    def blocking_copy(tensor):
        while queued:
            launch(*queued.pop(0))
        return tensor

    monkeypatch.setattr(ops, "probe", lambda *arguments: queued.append(arguments))
    monkeypatch.setattr(torch.Tensor, "cpu", blocking_copy)
    output = with_nan(torch.rand(4, 8), 1, 1) if read is Bench.capture else torch.rand(4, 8)
    assert same_bits(read(bench.probe(output=output)).tensors["output"].tensor, output)
