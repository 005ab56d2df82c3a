"""A tracer on the CPU with as little model as possible, for tests that need many steps."""

import numpy as np
import torch

from nanprobe.device import layout
from nanprobe.device.link import HostLink
from nanprobe.operations.dense import MODULE
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer
from tests.tracer.late_device import OPERANDS

_ONE, _STARTS, _DECODING = np.ones(1, int), [np.arange(2)] * layout.SPACES, np.zeros(1, bool)


class Bare:
    """One request in each step. A snapshot holds `width` floats."""

    def __init__(self, folder, rank=0, width=4, sites=8, backend="Bare", **settings):
        self.sites = [Site(f"layers.{n}", MODULE, backend, operands=OPERANDS) for n in range(sites)]
        defaults = {"arena_size": 2 << 20, "snapshot_interval": 0, "timeline_steps": 16}
        settings = Settings(dir=folder, **defaults | settings)
        link, rows = HostLink(torch.device("cpu")), [1] * layout.SPACES
        self.tracer = Tracer(settings, link, self.sites, rows, Identity({}, rank))
        self.good, self.steps = torch.ones(1, width), 0
        self._input = torch.ones(1, 1)
        self.bad = self.good.index_fill(1, torch.tensor([0]), torch.nan)

    def step(self, site=None, output=None):
        self.steps += 1
        lengths = _ONE * (2 + self.steps % 5000)
        self.tracer.begin(StepBatch([f"r{self.steps}"], _ONE, lengths, _DECODING, 1, _STARTS))
        if site is not None:
            self.sites[site].probe({"output": output, "input": self._input})
        self.tracer.end()

    def fail(self, site):
        self.step(site, self.bad)
        self.tracer.flush(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tracer.close(60)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
