"""Ordinary attention, under vLLM's own classes and under its Transformers backend."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from rig import Engine, Fault, as_qwen3, checkpoint

pytestmark = pytest.mark.engine

PROMPT = [3 + i * i % 499 for i in range(70)]


def qwen3(folder):
    return as_qwen3(checkpoint("dense", folder))


def smollm2(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.parametrize(
    ("make", "gpu", "served_by", "query", "lengths"),
    [
        (qwen3, "B200", "Qwen3ForCausalLM", "query", "seq_lens"),
        (smollm2, "H200", "TransformersForCausalLM", "q", "seqused_k"),
    ],
    ids=["FLASHINFER", "FLASH_ATTN"],
)
def test_a_dense_model_matches_transformers_and_takes_a_fault(
    tmp_path, make, gpu, served_by, query, lengths
):
    model = make(tmp_path / "model")
    options = {"dtype": "float16", "gpu": gpu, "max_num_batched_tokens": 96}
    with Engine(model, tmp_path / "engine", **options) as engine:
        assert engine.on_workers(lambda worker: type(worker.get_model()).__name__) == [served_by]
        (reply,) = engine.generate([PROMPT], max_tokens=2, logprobs=0)
        engine.plant(Fault("attention", layer=1, witness=True))
        (spoiled,) = engine.generate([PROMPT], max_tokens=1)
        (witness,) = engine.witnesses()
    assert (spoiled.token_ids, witness["layer"]) == ([0], 1)
    # The first 64 tokens came from the prefix cache.
    assert (len(witness[query]), witness[lengths].tolist()) == (6, [70])

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT + reply.token_ids])).logits[0]
    expected = logits[len(PROMPT) - 1 : -1].log_softmax(-1)[range(2), reply.token_ids]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=0.05)
