"""Tells the stand-ins which rank, step and layer they run in, and runs a test's calls."""

import functools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from rig import graphs
from rig.environment import FOLDER
from rig.faults import FaultFolder
from rig.leaves.injection import Call, Injector, Site, Step
from rig.sglang import CALL
from rig.sglang.patches import on_import

_WARM_UP = Step(served=False, real_tokens=0, longest_sequence=0, warming_up=True)
_now = SimpleNamespace(step=_WARM_UP, site=Site())


def leaf(injector: Injector, name: str, body: Callable[..., Any], *arguments: Any) -> Any:
    """Run `body` on a `Call` and the arguments, as one kernel. A graph freezes its layer."""
    site = _now.site

    def kernel(*given: Any) -> Any:
        def run(call: Call) -> Any:
            return body(call, *given)

        return injector.run(name, site, {}, run)

    return graphs.launch(f"leaf::{name}", kernel, *arguments)


def follow() -> Injector:
    injector = Injector(FaultFolder(Path(os.environ[FOLDER])), 0, 0, lambda: _now.step)

    @on_import("sglang.srt.model_executor.model_runner")
    def _(module: Any) -> None:
        def note_step(runner: Any, batch: Any, *_: Any, **__: Any) -> None:
            injector.rank = torch.distributed.get_rank()
            if not runner.is_draft_worker:
                _now.step = Step(True, len(batch.input_ids), int(batch.seq_lens.max()))

        _precede(module.ModelRunner, "forward", note_step)

    @on_import("sglang.srt.managers.scheduler")
    def _(module: Any) -> None:
        _precede(module.Scheduler, "get_internal_state", _answer_call)

    @on_import("sglang.srt.layers.radix_attention")
    def _(module: Any) -> None:
        _precede(module.RadixAttention, "forward", _note_layer)

    @on_import("sglang.srt.layers.attention.base_attn_backend")
    def _(module: Any) -> None:
        """A prefill graph's replay calls nothing of the layer but this."""
        _precede(module.AttentionBackend, "forward", lambda *given, **_: _note_layer(given[4]))

    @on_import("sglang.srt.layers.moe.fused_moe_triton.layer")
    def _(module: Any) -> None:
        _precede(module.FusedMoE, "run_moe_core", _note_layer)

    @on_import("sglang.srt.models.deepseek_v2")
    def _(module: Any) -> None:
        _precede(module.DeepseekV2AttentionMLA, "forward", _note_layer)  # it may write the cache

    return injector


def _answer_call(scheduler: Any, *_: Any) -> None:
    if (call := Path(os.environ[FOLDER], CALL)).exists():
        draft = call.with_suffix(f".draft{(rank := torch.distributed.get_rank())}")
        draft.write_bytes(pickle.dumps(pickle.loads(call.read_bytes())(scheduler)))
        draft.replace(call.with_suffix(f".{rank}"))


def _note_layer(layer: Any, *_: Any, **__: Any) -> None:
    _now.site = Site(layer.layer_id)


def _precede(owner: type, name: str, first: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, both)
