"""A GPT-2, whose MLP nanprobe does not know, on SGLang's own Triton attention kernels."""

import json

import pytest

from rig import checkpoint
from rig.checkpoints.configs import VOCABULARY
from tests.engines.sglang.served.harness import (
    DECODE_GRAPHS,
    NO_PREFILL_GRAPHS,
    PROMPTS,
    SHORT,
    traced_server,
)
from tests.helpers import blame

CONFIG = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": VOCABULARY}
CONFIG |= {"n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 2048}
CONFIG |= {"bos_token_id": None, "eos_token_id": None}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    model = checkpoint("dense", (folder := tmp_path_factory.mktemp("gpt2")) / "model")
    (model / "config.json").write_text(json.dumps(CONFIG))
    flags = ["--load-format", "dummy", "--dtype", "float16", "--attention-backend", "triton"]
    with traced_server(model, folder, [*flags, *DECODE_GRAPHS, *NO_PREFILL_GRAPHS]) as traced:
        yield traced


def test_the_real_kernels_agree_with_the_reference(traced):
    found = traced.check_references(
        "h.0.attn.attn.prefill", "h.1.attn.attn.decode", prompts=PROMPTS
    )
    assert {each["origin"]["backend"] for each in found} == {"Triton"}
    assert found[0]["unwatched"] == []


def test_an_unknown_block_has_a_coarse_site(traced):
    def spoil(scheduler):
        model = scheduler.tp_worker.model_runner.model
        model.get_parameter("transformer.h.1.mlp.c_proj.weight").data[0, 0] = float("nan")

    traced.server.on_ranks(spoil)
    _, [incident] = traced.run([SHORT], max_new_tokens=1)
    assert blame(incident) == ("mixer", 1, "bad_weight")
    assert incident["origin"]["site"] == "transformer.h.1.mlp"
