"""The ledger's way to the host."""

from unittest import mock

import pytest
import torch

from nanprobe.device.link import HostLink
from nanprobe.tracer.readback.ring import LedgerRing
from nanprobe.tracer.step import Step, StepBatch


def test_the_copy_to_the_host_follows_the_step_on_a_stream_of_its_own():
    link, event, target, seen = HostLink(torch.device("cpu")), mock.Mock(), mock.Mock(), []
    compute = torch.cpu.current_stream()
    target.copy_ = lambda *_, **__: seen.append(("copy", torch.cpu.current_stream()))
    event.record = lambda stream: seen.append(("record", stream))
    event.wait = lambda stream: seen.append(("wait", stream))
    link.send(torch.zeros(1), target, event)
    side = seen[1][1]
    assert seen == [("record", compute), ("wait", side), ("copy", side), ("record", side)]
    assert side not in (compute, link._stream)
    assert torch.cpu.current_stream() is compute


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_page_has_its_own_steps_ledger(kind):
    work, read = torch.ones(1 << (28 if kind == "cuda" else 4), device=kind), []
    link = HostLink(work.device)
    ledger = link.device_buffer(4096, torch.int64)
    readback = LedgerRing(link, ledger, 1, lambda _, words: read.append(set(words)), lambda: None)
    for number in range(20):
        work.add_(1)  # keeps a GPU behind the host
        ledger.fill_(number)
        readback.send(Step(number, 0, 0, StepBatch.empty("dummy")), readback.reserve())
    assert readback.wait(60)
    readback.close()
    assert read == [{number} for number in range(20)]
