"""What the installed release is known to do. nanprobe itself never looks at the version."""

import json
import os
import subprocess
from importlib import metadata

VERSION = metadata.version("vllm")
MINOR = int(VERSION.split(".")[1])

V1, V2 = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"
DENSE_RUNNER, MOE_RUNNER = (V1 if MINOR < 27 else V2), (V1 if MINOR < 29 else V2)
HAS_WHOLE_CHUNKS = MINOR <= 27  # each context chunk covers every prefill request

FA4, RAGGED = "FLASH_ATTN (FA4)", "TRTLLM_RAGGED"
DEFAULT_PREFILL, OTHER_PREFILL = (RAGGED, FA4) if MINOR == 18 else (FA4, RAGGED)
# The `attention_config` that selects OTHER_PREFILL.
OTHER_PREFILL_CONFIG = {
    18: {"use_trtllm_ragged_deepseek_prefill": False},
    20: {"use_trtllm_ragged_deepseek_prefill": True},
}.get(MINOR, {"mla_prefill_backend": RAGGED})


def json_from(python, *arguments):
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def on_todays_release(*arguments):
    """Runs the Python that tools/compat.py was started with."""
    return json_from(os.environ["COMPAT_CURRENT_PYTHON"], *arguments)


def recorded_release(replay):
    """The vLLM that wrote the snapshot, if the replay says that it is not the installed one."""
    return {each["package"]: each["recorded"] for each in replay["versions_differ"]}.get("vllm")
