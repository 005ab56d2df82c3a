"""Up to 0.27, the worker builds its runner in the midst of CUDA's set-up, and it may be V1."""

from importlib import import_module
from typing import Any
from unittest import mock

from vllm.v1.worker.workspace import init_workspace_manager

from rig.inside.modules import patchable


def create(worker: Any) -> Any:
    init_workspace_manager(worker.device, 1)
    if worker.use_v2_model_runner:
        patchable("vllm.v1.worker.cpu.buffer_utils").is_uva_available = lambda: True
        # 0.27 has no switch for its made-up requests, which are slow in the interpreter.
        patchable("vllm.v1.worker.gpu_worker").warmup_kernels = lambda *_: None
    name = "gpu.model_runner" if worker.use_v2_model_runner else "gpu_model_runner"
    module = import_module(f"vllm.v1.worker.{name}")
    runner = module.GPUModelRunner(worker.vllm_config, worker.device)
    if is_v1(runner):
        _never_rewind_generators(runner)
    return runner


def _never_rewind_generators(runner: Any) -> None:
    """V1 takes back the draw of a seeded, unfinished prefill. A CPU's generator cannot."""
    keep_books = runner._bookkeeping_sync

    def without_generators(*args: Any) -> Any:
        with mock.patch.object(runner.input_batch, "generators", {}):
            return keep_books(*args)

    runner._bookkeeping_sync = without_generators


def is_v1(runner: Any) -> bool:
    return not hasattr(runner, "input_buffers")


def v1_batch_size(runner: Any) -> tuple[int, int]:
    """The step's real tokens and its longest sequence."""
    lengths = getattr(runner.seq_lens, "gpu", runner.seq_lens)
    return int(runner.query_start_loc.gpu[-1]), int(lengths.max())
