"""A small attached model that is served from a thread, as a worker's is."""

import contextlib
import threading

import torch
from torch import nn

import nanprobe
from tests.helpers import cli_json, wait_until


class Served:
    """Three linear layers. `spoil` maps a layer to what its kernel does to the right result."""

    def __init__(self, folder, width=64, dtype=torch.float32):
        torch.manual_seed(0)
        folder.mkdir(exist_ok=True)
        self.folder, self.spoil = folder, {}
        self.model = nn.ModuleDict({"layers": nn.ModuleList(), "unused": nn.Linear(1, 1)})
        for layer in range(3):
            self.model["layers"].append(linear := nn.Linear(width, width, dtype=dtype))
            linear.forward = self._kernel(layer, linear.forward)
        self.model.forward = nn.Sequential(*self.model["layers"]).forward
        self.inputs = torch.randn(4, width, dtype=dtype)
        self.healthy = self.step()

    def _kernel(self, layer, forward):
        return lambda values: self.spoil.get(layer, lambda output: output)(forward(values))

    def __enter__(self):
        self.attachment = nanprobe.attach(self.model, self.folder)
        self.tracer = self.attachment._tracer
        return self

    def __exit__(self, *_):
        self.attachment.close()

    def step(self):
        with torch.no_grad():
            return self.model(self.inputs)

    def fail(self, layer=1):
        self.spoil[layer] = lambda output: output.index_fill(0, torch.tensor([1]), torch.nan)
        try:
            self.step()
        finally:
            del self.spoil[layer]

    def incidents(self):
        self.tracer.flush(60)
        return cli_json("list", self.folder)

    def worker(self, condition=lambda _: True):
        """Its heartbeat, once that meets the condition."""

        def found():
            workers = cli_json("status", self.folder)["workers"]
            return next((w for w in workers if w["state"] != "starting" and condition(w)), None)

        return wait_until(found)


@contextlib.contextmanager
def traffic(step, pause=0.005):
    stop = threading.Event()

    def serve():
        while not stop.wait(pause):
            step()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
