"""What the tests of MoE layers share."""

import math

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file

from rig import Fault
from tests.engines.vllm.support.harness import snapshot_of

# Prompts of one token, so that row n of a step is request n.
SINGLES = [[token] for token in (5, 17, 40, 99, 123, 250, 333)]


def parameter(layer, name):
    return f"model.layers.{layer}.mlp.experts.routed_experts.{name}"


def spoil(index):
    return lambda weight: weight[index].fill_(math.nan)


def warnings(traced, since=0):
    return [line for line in traced.engine.log[since:].splitlines() if "bad weights" in line]


def kept_experts(snapshot):
    parts = [name.split(".") for name in snapshot.tensors if name.startswith("experts.")]
    return {int(each[1]) for each in parts if len(each) == 3}


def look_at(traced, layer):
    """A snapshot of a layer in which only the last of the single rows is bad."""
    _, [incident] = traced.run(SINGLES, Fault("moe", layer=layer), max_tokens=1)
    return incident, snapshot_of(incident)


class Checkpoint:
    """Computes a layer's routed experts from the files, with compressed-tensors' unpackers."""

    def __init__(self, folder, layer):
        self._weights = load_file(folder / "model.safetensors")
        self._mlp = f"model.layers.{layer}.mlp"

    def shares(self, snapshot):
        """Each row's score for the experts that it goes to, and zero for the others."""
        scores = snapshot.tensors["router_logits"].tensor[: len(SINGLES)].float().sigmoid()
        biased = scores + self._weights[f"{self._mlp}.gate.e_score_correction_bias"]
        return scores * (biased >= biased.topk(2).values[:, -1:])

    def choices(self, snapshot):
        return [set(row.nonzero()[:, 0].tolist()) for row in self.shares(snapshot)]

    def error(self, snapshot):
        """Of the healthy rows, relative to their norm."""
        x = snapshot.tensors["input"].tensor[: len(SINGLES)].float()
        shares = self.shares(snapshot)
        if snapshot.scalars["renormalize"]:
            shares /= shares.sum(1, keepdim=True)
        shares *= snapshot.scalars["routed_scaling_factor"]
        expected = sum(shares[:, [each]] * self._expert(each, x) for each in range(8))[:-1]
        output = snapshot.tensors["output"].tensor[: len(expected)]
        return float((output - expected).norm() / expected.norm())

    def _expert(self, expert, x):
        gate, up, down = (self._matrix(expert, name) for name in ("gate", "up", "down"))
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def _matrix(self, expert, projection):
        prefix = f"{self._mlp}.experts.{expert}.{projection}_proj."
        stored = {k[len(prefix) :]: v for k, v in self._weights.items() if k.startswith(prefix)}
        values = stored.get("weight_packed", stored.get("weight"))
        if values.dtype == torch.int32:
            values = unpack_from_int32(values, 4, stored["weight_shape"].tolist())
        elif values.dtype == torch.uint8:
            values = unpack_fp4_from_uint8(values, len(values), 2 * values.shape[1], torch.float32)
        scales = torch.atleast_2d(stored.get("weight_scale", torch.ones(1)))
        scales = (scales - 127.0).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales.repeat_interleave(len(values) // len(scales), 0)
        scales = scales * stored.get("weight_scale_2", 1) / stored.get("weight_global_scale", 1)
        return values.float() * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
