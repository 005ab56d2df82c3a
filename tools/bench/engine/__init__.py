"""The plugin in real vLLM on the rig, with 61 tiny layers under recorded graphs."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.engine import containment, imports, inside
from bench.figures import Row, figure
from bench.sites import ROW_CAPACITIES, Shapes
from nanprobe.device.ledger import Buffers
from nanprobe.tracer.readback.ring import ring_words
from rig import Engine, checkpoint
from rig.checkpoints import weights

_LAUNCHES = {("standard", "breakable"): 12, ("standard", "full"): 12, ("light", "breakable"): 6}
_TIMED = "standard", "breakable"
_MICROSECONDS = {1: 50, 256: 150}  # by the number of requests


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        model = _deep_model(Path(folder) / "model")
        counted: dict[tuple[str, str], inside.Counts] = {}
        for way in _LAUNCHES:
            with _engine(model, *way) as engine:
                counted[way] = engine.on_llm(inside.count)
                if way == _TIMED:
                    bookkeeping = engine.on_llm(inside.time_bookkeeping, list(_MICROSECONDS))
                    (starts,) = engine.on_workers(inside.time_start)
        contained = _time_containment(Path(folder) / "contained")

    for requests, (serving, reading) in bookkeeping.items():
        label = f"Host bookkeeping in a step of {requests} request{'s' * (requests > 1)}"
        both = figure(map(sum, zip(serving, reading, strict=True)), "µs")
        beside = {"serving thread": figure(serving, "µs"), "read-back": figure(reading, "µs")}
        yield Row(label, both, _MICROSECONDS[requests], beside=beside)
    yield Row("What containment adds to a healthy step on the host", figure(contained, "µs"), 20)
    for (level, mode), counts in counted.items():
        beside = {"in the graph": figure([counts.in_graph])}
        beside["the graph's other kernels"] = figure([counts.others_in_graph])
        kind = "compiled" if mode == "full" else mode
        label = f"Launches in a 61-layer decode step at `{level}`, {kind}"
        yield Row(label, figure([counts.launches]), _LAUNCHES[level, mode], beside=beside)
    every, sites = counted.values(), counted[_TIMED].sites
    yield Row("Host syncs in those steps", figure([sum(each.syncs for each in every)]), 0)
    unwarmed = sum(each.unwarmed for each in every)
    yield Row("Kernel variants used in serving and not warmed", figure([unwarmed]), 0)
    ledger = Buffers(torch.device("cpu"), "torch", sites, ROW_CAPACITIES, 0).ledger
    beside = {"sites": figure([sites])}
    size = ledger.nbytes + ring_words(ledger, ROW_CAPACITIES[-1]) * ledger.itemsize
    yield Row("Device memory for the ledger and its ring", figure([size], "MiB"), 8, beside=beside)

    off, on = imports.seconds()
    yield Row("Start-up when off", figure(off, "ms"), 5)
    beside = {"imports": figure(on, "s"), "61 layers' set-up": figure(starts, "s")}
    yield Row(
        "Start-up when on", figure(map(sum, zip(on, starts, strict=False)), "s"), 2, None, beside
    )


def _time_containment(folder: Path) -> list[float]:
    """Its work is the same for any number of layers."""
    env = {"NANPROBE": "1", "NANPROBE_CONTAIN": "retry", "NANPROBE_DIR": str(folder / "incidents")}
    with Engine(checkpoint("moe", folder / "model"), folder, env=env) as engine:
        return engine.on_llm(containment.time_step, 8)


def _deep_model(folder: Path) -> Path:
    layers, folder = Shapes().layers, checkpoint("moe", folder)
    save_file(weights.deepseek(layers, {}), folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def _engine(model: Path, level: str, mode: str) -> Iterator[Engine]:
    folder = model.parent / f"{level}-{mode}"
    options: dict[str, Any] = {
        "env": {"NANPROBE": level, "NANPROBE_DIR": str(folder / "incidents")},
        "compilation_config": {"cudagraph_capture_sizes": [1]},
        # Each row of a 61-layer step takes the rig about half a second.
        "max_model_len": 64,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 16,
    }
    with Engine(model, folder, mode=mode, **options) as engine:
        yield engine
