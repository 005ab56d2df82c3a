"""vLLM's GPU worker on the CPU. Loading, profiling, capture and every step stay vLLM's own."""

from rig.inside import device

device.install_streams()

# ruff: noqa: E402
import contextlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from vllm.platforms import current_platform
from vllm.utils.mem_utils import MemorySnapshot
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker

from rig import environment, graphs
from rig.faults import FaultFolder
from rig.inside import interpreter, kernels, loopback
from rig.inside.cpu_platform import DEVICE_MEMORY
from rig.inside.modules import patchable
from rig.inside.older import runners as older_runners
from rig.leaves.injection import Injector, Step


class RigWorker(gpu_worker.Worker):
    _warmed_up = False
    _serving = False
    _sampling = False

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        folder = Path(os.environ[environment.FOLDER])
        dp_rank = self.parallel_config.data_parallel_index
        self._injector = Injector(FaultFolder(folder), self.rank, dp_rank, self._current_step)
        self._injector.first_draft_layer = self.model_config.get_total_num_hidden_layers()
        loopback.install()
        interpreter.install()
        device.install_graphs()
        self._binder = kernels.install(self.vllm_config, self._injector)
        _shorten_warm_up()

        meeting = loopback.rendezvous(self.distributed_init_method, folder)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, meeting, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        if current_platform.is_cuda():
            self._measure_memory()
        else:
            self.init_snapshot = SimpleNamespace(free_memory=DEVICE_MEMORY)
        if hasattr(self, "_init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
        else:
            self.model_runner = older_runners.create(self)
        if self.model_config.enable_sleep_mode:
            from rig.inside.sleep import ScribblingSleep  # whose base class is a recent one

            self._sleep_mode_backend = self._scribbler = ScribblingSleep(self.model_runner)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self._warmed_up = True
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self._serving = self._warmed_up
        try:
            return super().execute_model(scheduler_output)
        finally:
            self._serving = False

    def sample_tokens(self, grammar_output: Any) -> Any:
        self._serving, self._sampling = self._warmed_up, True
        try:
            return super().sample_tokens(grammar_output)
        finally:
            self._serving = self._sampling = False

    def rig_call(self, call: bytes) -> bytes:
        """The far end of `Engine.on_workers`."""
        fn, args = pickle.loads(call)
        return bytes(cloudpickle.dumps(fn(self, *args)))

    def rig_stats(self) -> dict[str, Any]:
        return {
            "captures": graphs.counts["captures"],
            "replays": graphs.counts["replays"],
            "calls": self._injector.calls.copy(),
        }

    def rig_bad_blocks(self) -> list[int]:
        """The KV blocks that hold NaN or Inf in any layer."""
        runner, bad = self.model_runner, set[int]()
        # A hybrid model's blocks change hands between dtypes. As float32, none looks bad by chance.
        dtype = torch.float32 if self.model_config.is_hybrid else self.model_config.dtype
        if self.cache_config.cache_dtype == "fp8":
            dtype = torch.float8_e4m3fn
        for pages in runner.kv_caches:
            blocks = pages.view(dtype).unflatten(0, (runner.kv_cache_config.num_blocks, -1))
            bad.update((~blocks.float().isfinite()).flatten(1).any(1).nonzero()[:, 0].tolist())
        return sorted(bad)

    @contextlib.contextmanager
    def _maybe_get_memory_pool_context(self, tag: str) -> Iterator[None]:
        yield
        if tag == "weights" and self.model_config.enable_sleep_mode:
            self._scribbler.note_loaded_buffers()

    def _measure_memory(self) -> None:
        from rig.inside import memory  # which earlier releases cannot import

        memory.install()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.init_free_memory = self.init_snapshot.free_memory
        self.requested_memory = self._resolve_requested_memory()

    def _current_step(self) -> Step:
        return Step(self._serving, *self._batch_size(), warming_up=not self._warmed_up)

    def _batch_size(self) -> tuple[int, int]:
        if older_runners.is_v1(self.model_runner):
            return older_runners.v1_batch_size(self.model_runner)
        # Read from the runner's persistent buffers, which are current under graph replay too.
        buffers = self.model_runner.input_buffers
        if self._sampling:
            # A draft model runs after the sampler, on a batch of its own.
            buffers = getattr(self.model_runner.speculator, "input_buffers", buffers)
        return int(buffers.query_start_loc[-1]), int(buffers.seq_lens.max())


def _shorten_warm_up() -> None:
    module = patchable(gpu_worker.__name__)
    module.kernel_warmup = _warm_up
    if not os.environ.get(environment.FAKE_REQUESTS):
        module.warmup_kernels = module.run_kv_cache_sizing_warmup = lambda *_: None


def _warm_up(worker: RigWorker) -> None:
    """Replaces the step that compiles CUDA kernels."""
    # The real step runs dummy batches through attention. An eager engine has no others.
    if any(fault.during == "warm_up" for fault in worker._injector.folder.plan()[1]):
        worker.execute_dummy_batch()
