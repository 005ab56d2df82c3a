"""SGLang's flags for a record: those that start a server like it, or that avoid its fault."""

import re

from nanprobe.engines.profile import Alternatives, flags_for, section
from nanprobe.incident.record import Record

# Each is recorded under the name of its flag.
RECORDED = (
    *("kv_cache_dtype", "page_size", "context_length", "disable_radix_cache"),
    *("chunked_prefill_size", "max_prefill_tokens", "speculative_algorithm"),
    *("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"),
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    "moe_runner_backend",
)
_SIZES = ("tp_size", "pp_size", "dp_size", "ep_size")
_ATTENTION = ("attention", "attention.prefill", "attention.decode")
_GENERAL_BACKENDS = ("flashinfer", "fa3", "fa4", "trtllm_mha", "trtllm_mla", "flashmla")
# SGLang has no one check of what a model allows, and falls back on Triton's attention on any GPU.
# No rule of its own forbids that for these families.
_TAKES_TRITON = re.compile(
    r"(Llama|Mistral|Mixtral|Qwen[23](Moe)?|Glm4Moe|GptOss|DeepseekV[23])ForCausalLM"
    r"|KimiK25ForConditionalGeneration"
)
_PLAIN_CACHES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_EXPERTS = re.compile(r"(\w+) with (\w+)")


def serve_command(record: Record) -> list[str]:
    environment = record.environment
    # SGLang settles the attention's backend in its flags, but leaves the experts' as "auto".
    if (experts := _experts(record)) and not _is_fork(record):
        environment = environment | {"moe_runner_backend": experts[2]}
    words = ["python", "-m", "sglang.launch_server", "--model-path", "MODEL"]
    words += flags_for(environment, "dtype", *RECORDED)
    if environment.get("has_draft_model") is True:
        words += ["--speculative-draft-model-path", "DRAFT_MODEL"]
    parallel = section(environment, "parallel")
    words += flags_for(parallel, *(key for key in _SIZES if parallel.get(key) != 1))
    if isinstance(environment.get("kt_method"), str):
        words += ["--kt-weight-path", "CPU_WEIGHTS"]
        words += flags_for(environment, "kt_method", "kt_num_gpu_experts")
    return words


def alternatives(record: Record) -> Alternatives:
    is_fork = _is_fork(record)
    option, backends = _backends(record) if record.origin.model == "target" else ("", None)
    return Alternatives(
        backend_option=option,
        backends=backends,
        # Some quantisation methods take only float16, and the record does not say which.
        bfloat16="" if record.environment.get("quantization") else "--dtype bfloat16",
        no_graphs="" if is_fork else "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
    )


def _backends(record: Record) -> tuple[str, list[str] | None]:
    origin, environment = record.origin, record.environment
    if origin.kind in _ATTENTION:
        # A flag for one phase overrides the general one.
        key = f"{origin.kind.rpartition('.')[2]}_attention_backend"
        key = key if environment.get(key) else "attention_backend"
        takes_triton = (
            environment.get(key) in _GENERAL_BACKENDS
            and environment.get("kv_cache_dtype") in _PLAIN_CACHES
            and not environment.get("speculative_algorithm")
            and _TAKES_TRITON.fullmatch(str(environment.get("architecture"))) is not None
        )
        return f"--{key.replace('_', '-')}", ["triton"] if takes_triton else None
    if experts := _experts(record):
        takes_triton = (
            experts[1] == "UnquantizedFusedMoEMethod"
            and experts[2] != "triton"
            and not section(environment, "parallel").get("expert_parallel")
        )
        return "--moe-runner-backend", ["triton"] if takes_triton else None
    return "", None


def _experts(record: Record) -> re.Match[str] | None:
    """Match the origin's method and runner. Those on the CPU or with own kernels have no runner."""
    return _EXPERTS.fullmatch(record.origin.backend) if record.origin.kind == "moe" else None


def _is_fork(record: Record) -> bool:
    return "sglang-kt" in section(record.environment, "versions")
