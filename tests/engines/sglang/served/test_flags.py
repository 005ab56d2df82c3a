"""SGLang's own parser takes the flags that a report and a mitigation give."""

import argparse
import re
from dataclasses import replace

from nanprobe.engines.sglang import flags
from nanprobe.incident.record import Origin
from nanprobe.reports.mitigation import mitigation
from tests.helpers import GOLDEN, embedded_record

SET_UP = {
    **{"dtype": "float16", "kv_cache_dtype": "fp8_e4m3", "page_size": 64, "context_length": 9000},
    **{"disable_radix_cache": True, "chunked_prefill_size": -1, "max_prefill_tokens": 16384},
    **{"speculative_algorithm": "EAGLE", "speculative_num_steps": 2, "speculative_eagle_topk": 1},
    **{"speculative_num_draft_tokens": 3, "moe_runner_backend": "flashinfer_trtllm"},
    **{"attention_backend": "flashinfer", "prefill_attention_backend": "fa3"},
    "decode_attention_backend": "trtllm_mla",
}


def parse(*words):
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
    return vars(parser.parse_args(words))


def fault(kind, backend="", cause="computed", **changes):
    record = embedded_record(GOLDEN / "snapshot.safetensors")
    environment = SET_UP | {"engine": "sglang", "architecture": "LlamaForCausalLM"} | changes
    origin, batch = Origin("x", 1, kind, backend, 0), replace(record.batch, graph_mode="full")
    return replace(record, origin=origin, batch=batch, cause=cause, environment=environment)


def test_the_command_gives_back_the_recorded_set_up():
    assert set(flags.RECORDED) <= SET_UP.keys()
    record = fault("moe", parallel={"tp_size": 8, "ep_size": 8, "pp_size": 1}, has_draft_model=True)
    given = parse(*flags.serve_command(record)[3:])
    assert {key: given[key] for key in SET_UP} == SET_UP
    assert (given["tp_size"], given["speculative_draft_model_path"]) == (8, "DRAFT_MODEL")
    record = fault("moe", "CompressedTensorsWNA16MoE with marlin", moe_runner_backend="auto")
    assert parse(*flags.serve_command(record)[3:])["moe_runner_backend"] == "marlin"


def test_every_mitigation():
    plain = {"speculative_algorithm": None}
    for record, key, value in (
        (fault("attention", **plain), "attention_backend", "triton"),
        (fault("attention.prefill", **plain), "prefill_attention_backend", "triton"),
        (fault("attention.decode", **plain), "decode_attention_backend", "triton"),
        (fault("moe", "UnquantizedFusedMoEMethod with aiter"), "moe_runner_backend", "triton"),
        (fault("moe", cause="overflow"), "dtype", "bfloat16"),
        (fault("moe", cause="padding_leak"), "disable_decode_cuda_graph", True),
    ):
        words = re.match(r"Serve with ([^,.]+)", mitigation(record)[0])[1].split()
        assert parse("--model-path", "MODEL", *words)[key] == value
