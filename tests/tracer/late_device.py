"""A device that runs behind the host, as a GPU does. Nothing happens on it until a test says so."""

import functools
import threading
from collections import deque
from pathlib import Path

import numpy as np
import torch

from nanprobe.device import layout, ops
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import HostLink
from nanprobe.device.operands import OperandTable
from nanprobe.incident import Role
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.operations.dense import MODULE
from nanprobe.operations.spec import Operand, Scan
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer
from tests.helpers import cli_json

OPERANDS = OperandTable(
    [
        Operand("output", Role.OUTPUT, scan=Scan.FINITE),
        Operand("input", Role.INPUT, scan=Scan.FINITE),
    ]
)
LAYERS, ROWS, WIDTH = 3, 32, 16


class LateEvent:
    done = False


class LateLink(HostLink):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.stream = deque()  # the compute stream
        self.stalled = None  # or a list, which then gets the copies that wait for the bus
        self.touches = []  # the names of the threads that used the device, from the side
        self.draining, self.may_drain = threading.Event(), threading.Event()
        self.may_drain.set()

    def new_event(self):
        event = LateEvent()
        event.query = lambda: self.touches.append(threading.current_thread().name) or event.done
        return event

    def hold(self, source, slot):
        self.stream.append(lambda: slot.copy_(source))

    def send(self, slot, target, event):
        target.fill_(-1)  # what a reader would see who did not wait for the event
        event.done = False

        def copy():
            target.copy_(slot)
            event.done = True

        self.stream.append(lambda: copy() if self.stalled is None else self.stalled.append(copy))
        self.stream.append(None)

    def _fetch(self, chunk, staged):
        self.touches.append(threading.current_thread().name)
        self.draining.set()
        assert self.may_drain.wait(60)
        super()._fetch(chunk, staged)


class LateModel:
    """Three layers that reuse their buffers. Each value is its step's number, unless it is bad."""

    def __init__(self, folder, monkeypatch, **settings):
        self.folder, self.link, self.steps = folder, LateLink(), 0
        self.weight = torch.ones(WIDTH, WIDTH)
        self.sites = [
            Site(f"layers.{n}", MODULE, "Late", operands=OPERANDS, group=f"layers.{n}")
            for n in range(LAYERS)
        ]
        for site in self.sites:
            site.weights = lambda _: {"weight": self.weight}
        self._values = torch.zeros(LAYERS + 1, ROWS, WIDTH)
        settings = Settings(dir=folder, arena_size=1 << 20, **{"snapshot_interval": 0} | settings)
        self.tracer = Tracer(settings, self.link, self.sites, [ROWS] * layout.SPACES, Identity({}))
        self.link.draining.clear()  # the self-test drained its own arena
        for owner, name in (
            (ops, "begin"),
            (ops, "probe"),
            (Buffers, "mark_poisoned"),
            (Buffers, "set_flags"),
        ):
            monkeypatch.setattr(owner, name, self._queued(getattr(owner, name)))

    def _queued(self, launch):
        return lambda *arguments: self.link.stream.append(lambda: launch(*arguments))

    def step(self, names, faults=None, skip=(), kv_lens=None):
        """Queues one decode step. `faults` maps a layer to the names that go bad in it."""
        self.steps += 1
        count, starts = len(names), np.arange(len(names) + 1)
        lengths = np.ones(count, int), np.full(count, 100 + self.steps)
        rows = [starts] * layout.SPACES
        batch = StepBatch(names, *lengths, np.zeros(count, bool), ROWS, rows)
        self.tracer.begin(batch, kv_lens=kv_lens)
        self.forward(
            {layer: np.isin(names, bad).nonzero()[0] for layer, bad in (faults or {}).items()}, skip
        )
        self.tracer.end()

    def forward(self, bad_rows, skip=()):
        launch, values = self.link.stream.append, self._values
        launch(lambda number=self.steps: values[0].fill_(number))
        for layer, site in enumerate(self.sites):
            given, output = values[layer], values[layer + 1]
            launch(lambda given=given, output=output: output.copy_(given))
            if layer in bad_rows:
                launch(
                    functools.partial(
                        output.index_fill_, 0, torch.tensor(bad_rows[layer]), torch.nan
                    )
                )
            if layer not in skip:
                site.probe({"output": output, "input": given})

    def run(self, steps=None):
        """Lets the device finish some of the queued steps, or all."""
        while self.link.stream and steps != 0:
            if launch := self.link.stream.popleft():
                launch()
            elif steps:
                steps -= 1

    def incidents(self):
        self.run()
        self.tracer.flush(60)
        return cli_json("list", self.folder)


def saved_input(incident):
    return read_snapshot(Path(incident["path"], "snapshot.safetensors")).tensors["input"].tensor
