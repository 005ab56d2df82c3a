"""What the op does with a launch that cannot go as it is."""

import pytest
import torch

from nanprobe.device import cpu, layout, ops
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import SelfTestError, self_test
from tests.device.harness import OPERANDS, with_nan


@pytest.mark.parametrize("name", ["input", "k"], ids=["scanned", "only-kept"])
def test_an_operand_on_another_device_is_left_out(new_bench, caplog, name):
    bench = new_bench().begin(4)
    buffers, other = bench.buffers, "meta" if bench.device.type == "cpu" else "cpu"
    tensors = [torch.ones(4, 8, device=other), with_nan(torch.ones(4, 8), 2, 0).to(bench.device)]
    codes = [OPERANDS.codes[name], OPERANDS.codes["output"]]
    ops._warn_of_foreign_operands.cache_clear()
    for site in range(2):  # not through the dispatcher, which runs no op on a meta tensor
        call = [site, layout.TOKENS, 0, 0, 0]
        ops.watch(buffers.ledger, buffers.arena, tensors, codes, call, buffers.kernels)
    assert bench.hits() == [(0, [2], layout.BAD_OUTPUT)]
    assert list(bench.capture().tensors) == ["output"]
    assert caplog.text.count(f"has an operand on {other}") == 1


def test_the_self_test_says_why_a_probe_does_not_launch(monkeypatch):
    def refuse(*_):
        raise RuntimeError("ptxas is missing")

    monkeypatch.setattr(cpu, "probe", refuse)
    with pytest.raises(SelfTestError, match=r"does not launch\. RuntimeError: ptxas is missing"):
        self_test(HostLink(torch.device("cpu")), "torch")
