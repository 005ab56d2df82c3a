"""Makes the sites hold their operands in vLLM's full CUDA graphs.

vLLM runs each such graph's forward once before it captures it, and that run is the rehearsal.
Whatever fails here leaves each site its own probe, so nothing goes unwatched.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanprobe.device import ops
from nanprobe.device.holding import HELD_BYTES, Holder, Rehearsal
from nanprobe.device.table import Table
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.older import runner_v1
from nanprobe.engines.vllm.plan import Plan
from nanprobe.errors import log, log_failure
from nanprobe.text import listed
from nanprobe.tracer.tracer import Tracer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

RESERVED_BYTES = 2 * HELD_BYTES  # the rest is for the tables, and for gaps in the graphs' pool
_SCALING = "_maybe_apply_routed_scale_to_output"
_REUSE = ("allow_buffer_reuse", "inplace_buffers")
_NAMED = 4


def follow(worker: Worker, plan: Plan, tracer: Tracer) -> None:
    """Call it before the first forward, since it changes how the model is compiled."""
    mode = plan.config.compilation_config.cudagraph_mode
    is_wanted = plan.settings.scan == "held" and plan.level != "light"
    if not (is_wanted and mode and mode.has_full_cudagraphs()) or runner_v1.is_present(plan.runner):
        return
    try:
        tracer.test_holding()
        _FullGraphs(plan, tracer).install(worker)
        plan.holds = True
    except Exception as error:
        log.warning("nanprobe: each site keeps its own probe, which costs more: %s", error)


class _FullGraphs:
    def __init__(self, plan: Plan, tracer: Tracer) -> None:
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

        self._plan, self._tracer, self._full = plan, tracer, CUDAGraphMode.FULL
        self._manager: Any = CudaGraphManager
        self._capture = CudaGraphManager.capture
        self._scalers = [module for module in plan.model.modules() if hasattr(module, _SCALING)]
        self._reserve: list[Tensor] = []
        self._inductor: dict[str, bool] = {}  # its settings as they were
        self._holder: Holder | None = None  # from a rehearsal, for the capture that follows
        self._unfilled: list[Table] = []
        self._overwritten: set[int] = set()
        self._held = self._launches = 0

    def install(self, worker: Worker) -> None:
        assert worker.device is not None
        # vLLM sizes its cache by what is left, and the graphs are captured after that.
        self._reserve.append(torch.empty(RESERVED_BYTES, dtype=torch.uint8, device=worker.device))
        observe(worker, "compile_or_warm_up_model", before=self._warming, always=self._warmed)
        # The managers are made later, and another engine in this process has its own.
        observe(self._plan.runner, "capture_model", before=self._patch, always=self._unpatch)
        if self._plan.is_compiled:
            import torch._inductor.config as inductor

            # Inductor would give an operand's buffer to a later kernel, whoever refers to it.
            self._inductor = {name: getattr(inductor, name) for name in _REUSE}
            for name in _REUSE:
                setattr(inductor, name, False)

    def _warming(self, *_: Any, **__: Any) -> None:
        self._reserve.clear()

    def _warmed(self) -> None:
        while self._inductor:
            setattr(torch._inductor.config, *self._inductor.popitem())
        self._report()

    def _patch(self, *_: Any, **__: Any) -> None:
        self._capture, self._held, self._launches = self._manager.capture, 0, 0

        @functools.wraps(self._capture)
        def capture(manager: Any, create_forward_fn: Any, *args: Any, **kwargs: Any) -> Any:
            create = functools.partial(self._create_forward, manager, create_forward_fn)
            return self._capture(manager, create, *args, **kwargs)

        self._manager.capture = capture

    def _unpatch(self) -> None:
        self._manager.capture = self._capture
        while self._unfilled:
            self._unfilled.pop().fill()

    def _create_forward(
        self, manager: Any, create: Any, shape: Any, *args: Any, **kwargs: Any
    ) -> Any:
        forward = create(shape, *args, **kwargs)
        if not callable(forward) or getattr(shape, "cg_mode", None) != self._full:
            return forward

        def rehearse_or_hold(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(forward, *args, **kwargs)
            holder, self._holder = self._holder, None
            with self._scaling_out_of_place():
                if not torch.cuda.is_current_stream_capturing():
                    return self._rehearse(run)
                if holder is None:
                    return run()
                # They live as long as the manager's graph of this shape.
                vars(manager).setdefault("nanprobe_tables", {})[shape] = holder.tables
                return self._hold(holder, run)

        return rehearse_or_hold

    def _rehearse(self, run: Callable[[], Any]) -> Any:
        rehearsal = Rehearsal(self._tracer.buffers)
        with ops.intercepted(rehearsal.take):
            result = run()
        try:
            self._holder = rehearsal.finish()
            self._overwritten |= rehearsal.overwritten
        except Exception:
            log_failure("the check that operands stay intact")
        return result

    def _hold(self, holder: Holder, run: Callable[[], Any]) -> Any:
        with ops.intercepted(holder.take):
            result = run()
        try:
            holder.finish()
        except Exception:
            log_failure("a scan of held operands")
        self._unfilled += holder.tables
        self._held, self._launches = self._held + holder.held, self._launches + holder.launches
        return result

    @contextlib.contextmanager
    def _scaling_out_of_place(self) -> Iterator[None]:
        """vLLM multiplies the experts' result in place. Compiled code does that out of place."""
        runners = [] if self._plan.is_compiled else self._scalers
        runners = [runner for runner in runners if _SCALING not in vars(runner)]
        for runner in runners:
            vars(runner)[_SCALING] = functools.partial(_scale_copies, getattr(runner, _SCALING))
        try:
            yield
        finally:
            for runner in runners:
                del vars(runner)[_SCALING]

    def _report(self) -> None:
        if self._held == self._launches:
            return
        names = [self._plan.sites[index].name for index in sorted(self._overwritten)]
        log.info(
            "nanprobe: in full graphs, %d of %d probes share a scan. The rest launch their own.%s",
            self._held,
            self._launches,
            f" The engine overwrites an operand of {listed(names, _NAMED)}." if names else "",
        )


class _Spared:
    """Stands in for a tensor in code that only applies `*=` to it, and leaves it as it is."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype

    def __imul__(self, factor: float) -> Tensor:
        return self.tensor * factor


def _scale_copies(scale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        results = scale(*(_Spared(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
        return tuple(each.tensor if isinstance(each, _Spared) else each for each in results)
    except (AttributeError, TypeError):  # it does more in this release, and has changed nothing yet
        return scale(*args, **kwargs)
