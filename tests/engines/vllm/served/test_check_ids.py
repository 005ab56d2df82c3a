"""`check` on the ids that vLLM really gives to embeddings and to offline requests."""

import json

import pytest

from rig import Fault, checkpoint
from tests.engines.vllm.support.harness import LONG, SHORT
from tests.engines.vllm.support.serving import serve, wait_for_incidents
from tests.helpers import cli_json

pytestmark = pytest.mark.engine


def checked(text, folder):
    (path := folder.with_name("reply")).write_text(text)
    result = cli_json("check", path, "--incidents", folder)
    requests = [each["id"] for found in result["incidents"] for each in found["requests"]]
    return result["numerical"], [each.rpartition("-")[0] for each in requests]


def test_a_null_embedding_leads_to_its_incident(tmp_path):
    model = checkpoint("dense", tmp_path / "model")
    with serve(model, tmp_path, runner="pooling", max_model_len=64) as server:
        server.plant(Fault("attention", layer=1, min_kv_len=len(LONG)))
        sound, spoilt = (
            server.request("POST", "/v1/embeddings", {"input": prompts})[1]
            for prompts in ([SHORT], [SHORT, LONG])
        )
        wait_for_incidents(server, 1)
    folder, expected = tmp_path / "incidents", ("yes", [f"{spoilt['id']}-1"])
    assert set(spoilt["data"][1]["embedding"]) == {None}
    assert checked(json.dumps(spoilt), folder) == expected
    assert checked(spoilt["id"], folder) == expected
    assert checked(json.dumps(sound), folder) == ("no", [])


def test_a_printed_request_output_leads_to_its_incident(eager_fp16):
    def generate(llm):
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": each} for each in (SHORT, LONG)]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=4, temperature=0), use_tqdm=False)
        llm.reset_prefix_cache()
        return [(each.request_id, repr(each)) for each in outputs]

    eager_fp16.clear()
    eager_fp16.engine.plant(Fault("decode", layer=1, min_kv_len=len(LONG)))
    (_, sound), (request_id, spoilt) = eager_fp16.engine.on_llm(generate)
    eager_fp16.engine.plant()
    eager_fp16.incidents()
    assert checked(spoilt, eager_fp16.folder) == ("yes", [request_id])
    assert checked(sound, eager_fp16.folder) == ("no", [])
