"""LoRA adapters over a sound model, compiled and under graphs."""

import itertools
import math

import pytest

from rig import Fault, as_qwen3, checkpoint, lora_adapter
from tests.engines.vllm.support.harness import MEDIUM, SHORT, timeline_of, traced_engine
from tests.helpers import affected, blame, cli_json, evidence

NUMBERS = itertools.count(1)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    model = as_qwen3(checkpoint("dense", folder / "model"))
    options = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 2, "dtype": "float16"}
    with traced_engine(model, folder, mode="full", **options) as traced:
        traced.model = model
        yield traced


def adapter(traced, name, weight=None, value=math.nan):
    def edit(weights):
        if weight:
            weights[weight][2, 5] = value

    folder = lora_adapter(traced.model, traced.engine.folder / name, edit=edit)
    return f"/home/someone/{name}", next(NUMBERS), str(folder)


def run(traced, adapters, *faults):
    """A request for each adapter, in one batch. Returns their ids, tokens and the incidents."""

    def serve(llm, adapters):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        prompts = [{"prompt_token_ids": MEDIUM if each else SHORT} for each in adapters]
        requests = [each and LoRARequest(*each) for each in adapters]
        given = SamplingParams(temperature=0, max_tokens=3)
        ids = llm.enqueue(prompts, given, lora_request=requests, use_tqdm=False)
        return ids, [x.outputs[0].token_ids for x in llm.wait_for_completion(use_tqdm=False)]

    traced.clear()
    traced.engine.plant(*faults)
    return *traced.engine.on_llm(serve, adapters), traced.incidents()


def test_a_sound_adapter_changes_the_reply_and_raises_nothing(traced):
    _, [tokens, _], incidents = run(traced, [adapter(traced, "sound"), None])
    traced.engine.dummy_step()
    assert incidents == traced.incidents() == []
    assert tokens != traced.engine.generate([MEDIUM], max_tokens=3)[0].token_ids
    assert "not watching" not in traced.engine.log
    assert "LoRA adapter sound" not in traced.engine.log


@pytest.mark.parametrize(
    ("weight", "value", "kind", "layer"),
    [
        ("model.layers.1.mlp.down_proj.lora_A", math.nan, "module", 1),
        ("model.layers.2.mlp.up_proj.lora_B", -math.inf, "module", 2),
        ("model.layers.1.self_attn.q_proj.lora_A", math.nan, "attention", 1),
        # This is finite in fp16, until vLLM multiplies it by alpha over the rank.
        ("model.layers.0.self_attn.o_proj.lora_B", 60000, "module", 0),
    ],
)
def test_a_bad_adapter_is_warned_of_and_named_with_its_weight(traced, weight, value, kind, layer):
    name = f"bad{next(NUMBERS)}"
    batch = [None, adapter(traced, name, weight, value), adapter(traced, f"{name}s-neighbour")]
    ids, _, [incident] = run(traced, batch)
    assert (blame(incident), affected(incident)) == ((kind, layer, "bad_weight"), [ids[1]])
    assert f"{weight} of the LoRA adapter {name} is non-finite" in evidence(incident)
    assert "neighbour" not in evidence(incident)
    warning = f"the LoRA adapter {name} is non-finite in {weight}"
    assert traced.engine.log.count(warning) == 1
    assert warning in timeline_of(incident).events["detail"].tolist()
    assert "look at the weights" in cli_json("replay", incident["path"])["conclusion"]


def test_a_decode_step_launches_twice_a_layer(traced):
    assert 2 * 3 < traced.launches_in_a_decode() <= 2 * 3 + 6


def test_a_second_bad_adapter_at_the_same_site_is_no_repeat(traced):
    weight = "model.layers.0.mlp.down_proj.lora_B"
    run(traced, [adapter(traced, "first", weight)])
    traced.clear, clear = (lambda: None), traced.clear
    try:
        *_, incidents = run(traced, [adapter(traced, "second", weight)])
    finally:
        traced.clear = clear
    assert ["adapter second" in evidence(each) for each in incidents] == [False, True]


def test_a_fault_in_loras_kernel_names_the_adapter_and_clears_its_weights(traced):
    ids, _, [incident] = run(traced, [adapter(traced, "innocent"), None], Fault("lora", layer=1))
    assert (blame(incident), affected(incident)) == (("module", 1, "bad_input"), [ids[0]])
    assert "uses the LoRA adapter innocent, which had no bad weight" in evidence(incident)
