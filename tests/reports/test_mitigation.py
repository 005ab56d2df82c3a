"""What `show` says to do until a fault is fixed, and the command that starts a server like it."""

import json
import shlex
from dataclasses import replace

import pytest

from nanprobe.engines.profile import profile_of
from nanprobe.incident import Cause
from nanprobe.incident.record import Contained, Link, Origin
from nanprobe.reports.mitigation import mitigation
from tests.helpers import cli_json, run_cli
from tests.replay import offline
from tests.reports.incidents import RECORD, report, write

PREFILL = "attention.prefill", "FLASH_ATTN (FA4)"
DECODE = "attention.decode", "FLASHINFER_MLA"
EXPERTS = "moe", "TrtLlmNvFp4ExpertsMonolithic, NVFP4 FLASHINFER_TRTLLM"
WRITE = "kv_write", "concat_and_cache_mla"
ALTERNATIVES = {
    "contain": False,
    "bfloat16": True,
    "attention": {"FLASHINFER_MLA": ["TRITON_MLA"]},
    "mla_prefill": {"FLASH_ATTN": ["TRTLLM_RAGGED"]},
    "moe": {"FLASHINFER_TRTLLM": ["marlin"]},
}
SET_UP = {
    **{"prefix_caching": False, "block_size": 64, "block_size_given": True},
    **{"max_model_len": 9000, "max_num_batched_tokens": 8448, "max_num_seqs": 8},
    **{"speculative_method": "eagle3", "num_speculative_tokens": 2, "enforce_eager": True},
    "parallel": {"tp_size": 8, "pp_size": 2, "dp_size": 2, "expert_parallel": True},
    **{"async_scheduling": False, "flash_attn_version": 2, "quantized_online": True},
    **{"kv_cache_dtype": "fp8", "attention_backend": "TRITON_MLA", "moe_backend": "marlin"},
}


def fault(site=PREFILL, cause="computed", **environment):
    environment = RECORD.environment | {"alternatives": ALTERNATIVES} | environment
    origin = Origin("model.layers.1.x", 1, *site, 0)
    batch = replace(RECORD.batch, graph_mode="full")
    return replace(RECORD, cause=cause, origin=origin, batch=batch, environment=environment)


def advice(record):
    return " ".join(mitigation(record))


def command(record):
    return profile_of(record.environment).serve_command(record)


# A fault, and the flag that avoids it.
CURES = [
    (fault(PREFILL), "--attention-config.mla_prefill_backend TRTLLM_RAGGED"),
    (fault(DECODE, "cache_tail"), "--attention-backend TRITON_MLA"),
    (fault(EXPERTS, "mismatch"), "--moe-backend marlin"),
    (fault(EXPERTS, "overflow", dtype="float16"), "--dtype bfloat16"),
    (fault(EXPERTS, "padding_leak"), "--enforce-eager"),
    (fault(WRITE, kv_cache_dtype="fp8"), "--kv-cache-dtype bfloat16"),
]


@pytest.mark.parametrize(("record", "flag"), CURES, ids=[flag for _, flag in CURES])
def test_show_and_the_report_end_with_the_flag(tmp_path, record, flag):
    last = run_cli("show", write(tmp_path / "one", record)).stdout.split("\n\n")[-1]
    assert last.startswith(f"Until it is fixed\n- Serve with {flag}")
    text = report(tmp_path / "one", tmp_path / "issue.md").read_text().replace("`", "")
    assert f"## Until it is fixed\n\n- Serve with {flag}" in text


@pytest.mark.parametrize(
    "record",
    [
        fault(EXPERTS, "overflow"),
        fault(EXPERTS, "overflow", dtype="float16", alternatives={"bfloat16": False}),
        fault(EXPERTS, "bad_input"),
        fault(EXPERTS, "cosmic_ray"),
        fault(WRITE),
        fault(WRITE, kv_cache_dtype="fp8", attention_backend="TOKENSPEED_MLA"),
        fault(PREFILL, alternatives={"mla_prefill": {"FLASH_ATTN": []}}),
        fault(("attention.decode", "A_MODELS_OWN")),
        fault(PREFILL, alternatives=None),
        fault(PREFILL, alternatives={"mla_prefill": 3}),
        replace(fault(), origin=replace(RECORD.origin, model="draft")),
    ],
)
def test_no_flag_is_offered_that_is_not_known_to_fit(record):
    assert "Serve with" not in advice(record)


def test_an_earlier_record_gets_the_option_if_its_release_has_it():
    assert "with --attention-config.mla_prefill_backend. The record does not" in advice(RECORD)
    old = replace(RECORD, environment=RECORD.environment | {"versions": {"vllm": "0.18.1"}})
    assert mitigation(old) == []
    assert command(old) == ["vllm", "serve", "MODEL", "--dtype", "bfloat16"]


def test_containment_is_offered_only_where_it_would_help():
    can = fault(alternatives={"contain": True})
    others = [
        fault(),
        fault(alternatives={"contain": True}, contain="fail"),
        fault(alternatives={}, engine="sglang"),
        replace(can, contained=Contained()),
        replace(can, cause="mismatch"),
        replace(can, cause="manual"),
        replace(can, by_request=True),
    ]
    assert "NANPROBE_CONTAIN=retry" in advice(can)
    assert [each for each in others if "NANPROBE_CONTAIN" in advice(each)] == []


def test_a_reader_gets_its_writers_flag_and_a_restart(tmp_path):
    write(tmp_path / "writer", replace(fault(EXPERTS), id="writer"))
    links = [Link("written_by", "writer")]
    write(tmp_path / "reader", replace(fault(DECODE, "cache"), id="reader", step=9, links=links))
    flag, restart = next(
        each["mitigation"] for each in cli_json("list", tmp_path) if each["id"] == "reader"
    )
    assert ("--moe-backend marlin" in flag, restart.startswith("Restart")) == (True, True)


def test_attach_gets_a_wider_dtype_and_nothing_about_servers():
    said = {cause: advice(fault(cause=cause, engine="torch")) for cause in (*Cause, "new")}
    assert "model.to(torch.bfloat16)" in said.pop("overflow")
    assert set(said.values()) == {""}


@pytest.mark.parametrize(
    ("changes", "flag"),
    [
        ({}, "--attention-backend triton"),
        ({"decode_attention_backend": "fa3"}, "--decode-attention-backend triton"),
        ({"attention_backend": "triton"}, None),
        ({"attention_backend": "dsa"}, None),
        ({"architecture": "Lfm2ForCausalLM"}, None),
    ],
)
def test_sglang(changes, flag):
    environment = {"engine": "sglang", "attention_backend": "flashinfer"} | changes
    said = advice(fault(("attention.decode", "FlashInferMLA"), **environment))
    assert said.startswith(f"Serve with {flag},") if flag else "Serve with" not in said


def test_one_flag_pins_no_experts_of_a_model_that_mixes_backends():
    assert command(fault(EXPERTS))[-2:] == ["--moe-backend", "flashinfer_trtllm"]
    mixed = fault(EXPERTS, alternatives={"moe": {"FLASHINFER_TRTLLM": [], "TRITON": []}})
    assert "--moe-backend" not in command(mixed)


def test_the_servers_own_flag_stays_where_it_says_more():
    experts = "moe", "TrtLlmMxfp4Experts, MXFP4 FLASHINFER_TRTLLM_MXFP4_MXFP8"
    assert "flashinfer_trtllm_afp8" in command(fault(experts, moe_backend="flashinfer_trtllm_afp8"))
    assert "--quantization" not in command(fault(experts, quantization="mxfp4"))


@pytest.mark.parametrize("suffix", ["md", "html"])
def test_a_report_has_the_set_up_and_the_whole_command(tmp_path, suffix):
    record = fault(**SET_UP, quantization=None)
    text = report(write(tmp_path / "one", record), tmp_path / f"issue.{suffix}").read_text()
    assert " ".join(command(record)[-4:]) in text
    for key in ("prefix_caching", "block_size", "max_num_batched_tokens", "speculative_method"):
        assert key in text
    assert "quantization" in text.partition("Not set:")[2][:100]


def test_the_title_has_the_checkpoints_architecture_and_never_its_folders_name(tmp_path):
    names = {
        "architecture": "TransformersForCausalLM",
        "checkpoint_architecture": "OlmoForCausalLM",
    }
    one = write(tmp_path / "one", fault(DECODE, model="model", **names))
    title = report(one, tmp_path / "issue.md").read_text().splitlines()[0].replace("`", "")
    assert (
        title == "# NaN or Inf in FLASHINFER_MLA decode attention, OlmoForCausalLM at KV length 20"
    )


PARSE = """
import json, shlex, sys
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.config.kernel import validate_moe_backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
for line in sys.argv[1:]:
    given = parser.parse_args(shlex.split(line))
    validate_moe_backend(given.moe_backend or "auto")
    AttentionBackendEnum[given.attention_backend or "FLASH_ATTN"]
    prefill = given.attention_config.mla_prefill_backend
    found = vars(given) | {"prefill": prefill and prefill.name}
    found["fa"] = given.attention_config.flash_attn_version
    print("parsed", json.dumps(found, default=str))
"""


@pytest.mark.slow
def test_vllms_own_parser_takes_every_flag():
    names = "BATCHED_TRITON DEEPGEMM_MXFP4 BATCHED_VLLM_CUTLASS FLASHINFER_CUTEDSL_BATCHED HUMMING"
    experts = [fault(("moe", f"Experts, FP8 {name}")) for name in names.split()]
    records = [fault(PREFILL, **SET_UP), fault(DECODE, **SET_UP, quantization="fp8"), *experts]
    lines = [shlex.join(command(each)[3:]) for each in records] + [flag for _, flag in CURES]
    done = offline.shared().run("-c", PARSE, *lines)
    parsed = [json.loads(x[7:]) for x in done.stdout.splitlines() if x.startswith("parsed ")]
    assert len(parsed) == len(lines), done.stderr
    expected = {
        **{"prefill": "FLASH_ATTN", "fa": 4, "attention_backend": "TRITON_MLA"},
        **{"enable_prefix_caching": False, "block_size": 64, "max_num_batched_tokens": 8448},
        **{"tensor_parallel_size": 8, "enforce_eager": True, "moe_backend": "marlin"},
    }
    assert {key: parsed[0][key] for key in expected} == expected
    assert parsed[0]["speculative_config"]["num_speculative_tokens"] == 2
    expected = {"attention_backend": "FLASHINFER_MLA", "fa": 2, "quantization": "fp8"}
    assert (expected | {"async_scheduling": False}).items() <= parsed[1].items()
    pinned = [each["moe_backend"] for each in parsed[2 : len(records)]]
    assert pinned == ["triton", "deep_gemm", "cutlass", "flashinfer_cutedsl", "humming"]
