"""Incidents to report on, among them a made-up one of a size that the rig cannot reach."""

import math
import random
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from nanprobe.incident import files
from nanprobe.incident.record import Batch, Origin, Request
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.incident.snapshot_file import write_snapshot
from nanprobe.incident.timeline import Timeline, timeline_bytes
from tests.helpers import GOLDEN, embedded_record, run_cli

RECORD = embedded_record(GOLDEN / "snapshot.safetensors")
# Made on the CPU rig: a planted decode fault on one of two ranks, and an empty row, with tensors.
BUNDLE = Path(__file__).parent / "golden" / "two-ranks-v1.zip"
SAMPLER_BUNDLE = BUNDLE.with_name("sampler-v1.zip")
BAD_LAYER, BAD_RANK, BAD_HEAD, HIT = 31, 5, 11, (17, 140, 141)


def write(folder, record=RECORD, snapshot=None, timeline=None):
    files.write_record(folder, record)
    if snapshot:
        write_snapshot(folder / files.SNAPSHOT, snapshot, record)
    if timeline:
        (folder / files.TIMELINE).write_bytes(timeline_bytes(timeline))
    return folder


def site(layer, part):
    return f"model.layers.{layer}.{'self_attn.mla_attn' if part == 'decode' else 'mlp'}.{part}"


def large(root, requests=256, ranks=8, layers=61, steps=256):
    """Rank 5's decode kernel spoils three requests in layer 31, and the others get its values."""
    lengths = random.Random(0)
    rows = [
        Request(f"chatcmpl-{lengths.getrandbits(64):016x}", "decode", 1, kv_len, place in HIT)
        for place in range(requests)
        for kv_len in [65_536 + place if place in HIT else int(lengths.lognormvariate(8.3, 1))]
    ]
    environment = RECORD.environment | {"parallel": {"world_size": ranks, "tp_size": ranks}}
    batch = Batch(requests, requests + 8, rows, "full")
    common = replace(RECORD, step=1_203_000 + steps, batch=batch, environment=environment)
    order = 2 * BAD_LAYER + 1
    for rank in set(range(ranks)) - {BAD_RANK}:
        origin = Origin(site(BAD_LAYER, "experts"), BAD_LAYER, "moe", "Marlin", rank, order + 1)
        write(
            root / f"rank{rank}", replace(common, id=f"r{rank}", origin=origin, cause="bad_input")
        )
    where = site(BAD_LAYER, "decode"), BAD_LAYER, "attention.decode", "FLASHINFER_MLA"
    record = replace(common, id="origin", origin=Origin(*where, BAD_RANK, order))
    output = torch.ones(requests + 8, 16, 8, dtype=torch.bfloat16)
    output[list(HIT), BAD_HEAD] = math.nan
    output[HIT[0], 2, 0], output[requests:] = math.inf, math.nan
    snapshot = Snapshot("mla_decode", {"output": Saved(output, "output")}, {}, requests, list(HIT))
    write(root / "origin", record, snapshot, timeline(layers, steps, record.step))
    return root


def timeline(layers=3, steps=4, last_step=RECORD.step, detail=""):
    parts = [(layer, part) for layer in range(layers) for part in ("decode", "experts")]
    names = [*(site(*each) for each in parts), "final_hidden_states", "logits"]
    noise = np.random.default_rng(0).lognormal(0, 0.2, (steps, len(names)))
    peak = (noise * np.geomspace(0.5, 60, len(names))).astype(np.float32)
    peak[-1, 2 * min(BAD_LAYER, layers - 1) :] = math.nan
    numbers = np.arange(steps) + last_step - steps + 1
    return Timeline(
        steps={"step": numbers, "time": numbers * 0.02},
        sites={
            "name": np.array(names),
            "kind": np.array(["module"] * len(names)),
            "layer": np.array([*(layer for layer, _ in parts), -1, -1]),
        },
        events={
            "step": np.array([0, numbers[steps // 2]]),
            "time": np.zeros(2),
            "name": np.array(["start", "weight_reload"]),
            "detail": np.array(["", detail]),
        },
        activity={"peak": peak, "order": np.tile(np.arange(len(names)) + 1, (steps, 1))},
    )


def small(folder, **changes):
    """The golden record alone, with changes."""
    return write(folder, replace(RECORD, **changes))


def batch_of(*ids):
    """Every request is hit."""
    return Batch(len(ids), len(ids), [Request(each, "decode", 1, 9, True) for each in ids])


def report(path, output, *options):
    result = run_cli("report", path, "-o", output, *options)
    assert result.exit_code == 0, result.output
    return output


def members(path):
    with zipfile.ZipFile(path) as bundle:
        return {name: bundle.read(name) for name in bundle.namelist()}


def zipped(path, contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as bundle:
        for name, data in contents.items():
            bundle.writestr(name, data)
    return path
