"""`nanprobe.attach` over many architectures, healthy and with a fault at a random place."""

import math
import random

import pytest
import torch

import nanprobe
from tests.engines.pytorch.architectures import CONFIGS, PADDED, build, inputs_for
from tests.helpers import cli_json, evidence

each_architecture = pytest.mark.parametrize("kind", list(CONFIGS))


@torch.no_grad()
def run(model):
    """Give the logits, and some generated tokens if the model makes text from text."""
    results = [model(**inputs_for(model)).logits]
    if model.can_generate() and model.main_input_name == "input_ids":
        results.append(model.generate(**PADDED, max_new_tokens=3, min_new_tokens=3, pad_token_id=0))
    return results


def trace(model, folder, level=None):
    with nanprobe.attach(model, folder, level):
        results = run(model)
    return results, cli_json("list", folder)


def plant_bad_weight(model, chance):
    name, weight = chance.choice(list(model.named_parameters()))
    weight.data[..., 0] = chance.choice([math.nan, math.inf]) if "A_log" not in name else math.nan
    return name


def plant_overflow(model, chance):
    """Scale a layer's finite weights until its result passes the limit of float16."""
    peaks = {}

    def note(module, _, output):
        peaks.setdefault(module, output.abs().max().item())

    kinds = ("Linear", "Conv1D", "Conv2d")
    layers = {x: name for name, x in model.named_modules() if type(x).__name__ in kinds}
    handles = [each.register_forward_hook(note) for each in layers]
    with torch.no_grad():
        model(**inputs_for(model))
    for each in handles:
        each.remove()
    factors = {
        x: 8e4 / peak
        for x, peak in peaks.items()
        if peak and x is not model.get_output_embeddings()
    }
    layer = chance.choice([x for x in factors if x.weight.abs().max().item() * factors[x] < 6e4])
    layer.weight.data = (layer.weight.float() * factors[layer]).half()
    return layers[layer]


@each_architecture
def test_a_healthy_model_is_quiet_and_unchanged(tmp_path, kind, caplog):
    model = build(kind, attn_implementation="eager")
    expected = run(model)
    for level in ("light", "standard", "deep"):
        results, incidents = trace(model, tmp_path, level)
        assert all(map(torch.equal, results, expected))
        assert incidents == []
    lines = [each.message for each in caplog.records if each.name == "nanprobe"]
    assert [line for line in lines if "nothing but zeros" not in line] == []  # as a new bias is


@each_architecture
@pytest.mark.parametrize("seed", range(3))
def test_a_bad_weight_is_named_with_its_module(tmp_path, kind, seed):
    model = build(kind)
    name = plant_bad_weight(model, random.Random(f"{kind} {seed}"))
    [incident] = trace(model, tmp_path)[1]
    assert (incident["origin"]["site"], incident["cause"]) == (
        name.rpartition(".")[0],
        "bad_weight",
    )
    assert f"The parameter {name} has" in evidence(incident)


@pytest.mark.slow
@each_architecture
@pytest.mark.parametrize("seed", range(1))
def test_an_overflow_is_laid_to_its_module_and_operation(tmp_path, kind, seed):
    model = build(kind, dtype=torch.float16)
    site = plant_overflow(model, random.Random(f"{kind} {seed}"))
    [incident] = trace(model, tmp_path)[1]
    assert (incident["origin"]["site"], incident["cause"]) == (site, "overflow")
    assert "The operation is aten." in evidence(incident)
