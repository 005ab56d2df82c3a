"""Finds a rank's sites and starts its tracer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from nanprobe.device.link import HostLink
from nanprobe.engines.common.between import modules_between
from nanprobe.engines.common.classes import is_a
from nanprobe.engines.sglang.flags import RECORDED
from nanprobe.engines.sglang.plan import Plan, arguments_of, device_of, parallel_of
from nanprobe.engines.sglang.sites import attention, blocks, experts, logits, sampler
from nanprobe.engines.sglang.steps import Steps
from nanprobe.errors import NanprobeError, log
from nanprobe.incident.workers import WorkerState
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity, describe_environment
from nanprobe.tracer.monitor import Monitor
from nanprobe.tracer.site import Site
from nanprobe.tracer.threads import DiskWatch
from nanprobe.tracer.tracer import Tracer
from nanprobe.tracer.writer.weights import Weight

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

_UNSET = (None, False, 1, "none")
# With one of these flags, a layer's rows are not the batch's tokens.
_MOVE_ALL_ROWS = (
    *("enable_two_batch_overlap", "enable_pdmux", "dllm_algorithm", "attn_cp_size"),
    *("enable_prefill_cp", "enable_nsa_prefill_context_parallel"),
)
_MOVE_FEED_FORWARD_ROWS = (
    *("enable_dp_attention", "moe_a2a_backend"),
    *("enable_attn_tp_input_scattered", "enable_layernorm_sp"),
)


def start(runner: ModelRunner, settings: Settings) -> tuple[Steps | None, str]:
    """Start tracing. If that fails, say why, so that the server goes on."""
    plan = None
    try:
        return _start(plan := Plan(runner, settings), settings), ""
    except Exception as error:
        for site in plan.sites if plan else ():
            site.bind(-1, None)
        is_bug = not isinstance(error, NanprobeError)
        log.error("nanprobe: tracing is off, and nothing is watched: %s", error, exc_info=is_bug)
        return None, str(error)


def report_blind(runner: ModelRunner | None, settings: Settings) -> Callable[[], None]:
    """Write a heartbeat that says `blind`, until the result is called."""
    try:
        identity = _identify(runner, settings) if runner else Identity({})
    except Exception:  # which may be why tracing could not start
        identity = Identity({})
    monitor = Monitor(
        settings, DiskWatch(settings.dir), lambda: identity.as_worker(settings, WorkerState.BLIND)
    )
    return functools.partial(monitor.close, leaves_heartbeat=True)


def _start(plan: Plan, settings: Settings) -> Steps:
    if settings.level != "light":
        _watch_layers(plan)
    for name, watch in (("logits", logits.watch), ("sampler", sampler.watch)):
        with plan.seam(name):
            watch(plan)
    _list_gaps(plan)
    identity = _identify(plan.runner, settings)
    requests = plan.index.most_requests
    rows = [plan.most_tokens + requests, requests, requests, 0]
    between = functools.partial(_weights_between, plan)
    link = HostLink(plan.device)
    tracer = Tracer(settings, link, plan.sites, rows, identity, plan.gaps, weights_between=between)
    plan.skip = tracer.coverage.add_gap
    if settings.contain != "off":
        tracer.background.containment.refusal = "only vLLM has it"
        log.warning("nanprobe: the setting contain is ignored, since only vLLM has it.")
    try:
        return Steps(plan, tracer, identity.rank)
    except Exception:
        tracer.close(0, leaves_heartbeat=False)
        raise


def _watch_layers(plan: Plan) -> None:
    if flag := _first_set(plan, _MOVE_ALL_ROWS):
        plan.skip("the layers", f"with {flag}, their rows are not the batch's tokens")
        return
    if not (layers := list(plan.decoder_layers())):
        plan.skip("the layers", "this model keeps its layers in no list")
    with plan.seam("attention"):
        attention.watch(plan, layers)
    if flag := _first_set(plan, _MOVE_FEED_FORWARD_ROWS):
        reason = f"with {flag}, their rows are not the batch's tokens"
        plan.skip("the MoE, dense and recurrent blocks", reason)
        return
    for path, layer in layers:
        for name, block in layer.named_children():
            with plan.seam(f"{path}.{name}"):
                if any(is_a(each, "FusedMoE") for each in block.modules()):
                    experts.watch(plan, f"{path}.{name}", block)
                elif not any(is_a(each, "RadixAttention") for each in block.modules()):
                    blocks.watch(plan, f"{path}.{name}", block)


def _list_gaps(plan: Plan) -> None:
    if plan.level == "deep":
        plan.skip("the submodules", "on SGLang the level deep watches what standard does")
    if plan.arguments.get("speculative_algorithm"):
        plan.skip(
            "the draft model and the sampler", "on SGLang, speculation goes round their sites"
        )
    if plan.arguments.get("enable_lora"):
        plan.skip("the LoRA adapters", "their fault shows as the next site's bad input")


def _first_set(plan: Plan, names: tuple[str, ...]) -> str | None:
    found = (name for name in names if plan.arguments.get(name) not in _UNSET)
    return next((f"--{name.replace('_', '-')}" for name in found), None)


def _weights_between(plan: Plan, clean: str | None, site: Site) -> Iterator[Weight]:
    modules = plan.model.named_modules(remove_duplicate=False)
    for path, module in modules_between(modules, plan.sites, clean, site):
        # MLA keeps its absorbed weights as plain attributes.
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield Weight(f"{path}.{name}", value)


def _identify(runner: ModelRunner, settings: Settings) -> Identity:
    arguments, config = arguments_of(runner), runner.model_config
    parallel = parallel_of(runner)
    tensor, pipeline = parallel.tp_group, parallel.pp_group
    size, stage = tensor.world_size * pipeline.world_size, pipeline.rank_in_group
    # Under DP attention the replicas are ranks of the one group, and are not counted again.
    replicas = 1 if arguments.get("enable_dp_attention") else arguments.get("dp_size") or 1
    replica = parallel.dp_rank if replicas > 1 else 0
    recorded = RECORDED + ("kt_method", "kt_num_gpu_experts") * bool(arguments["kt_weight_path"])
    draft = arguments.get("speculative_draft_model_path")
    environment = describe_environment(device_of(runner)) | {
        "engine": "sglang",
        "level": settings.level,
        "model": Path(config.model_path).name,  # a full path may hold a user's name
        "architecture": type(runner.model).__name__,
        "dtype": str(config.dtype).removeprefix("torch."),
        "quantization": config.quantization,
        **{name: arguments.get(name) for name in recorded},
        "has_draft_model": draft not in (None, arguments.get("model_path")),
        "parallel": {
            "world_size": size,
            "tp_size": tensor.world_size,
            "pp_size": pipeline.world_size,
            "dp_size": replicas,
            "ep_size": arguments.get("ep_size") or 1,
            "expert_parallel": (arguments.get("ep_size") or 1) > 1,
            "tp_rank": tensor.rank_in_group,
            "pp_rank": stage,
            "dp_rank": replica,
        },
    }
    rank = replica * size + stage * tensor.world_size + tensor.rank_in_group
    return Identity(environment, rank, stage)
