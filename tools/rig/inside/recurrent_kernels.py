"""The kernels of GDN, KDA and Mamba2. vLLM's own Triton ones run, and faults follow them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rig import graphs
from rig.inside import sites
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import recurrent
from rig.leaves.injection import Call, Injector, Rows

_MAMBA = "vllm.model_executor.layers.mamba"
_K3 = "vllm.models.kimi_k3.nvidia"
_FLA = "vllm.third_party.flash_linear_attention.ops"
_WIDER = 32
_TILES = (
    (f"{_FLA}.fused_recurrent", "fused_recurrent_gated_delta_rule_packed_decode_kernel", "BV"),
    (f"{_MAMBA}.ops.causal_conv1d", "_causal_conv1d_fwd_kernel", "BLOCK_N"),
    (f"{_MAMBA}.ops.causal_conv1d", "_causal_conv1d_update_kernel", "BLOCK_N"),
    (f"{_MAMBA}.ops.gather_initial_states", "_gather_initial_states_kernel", "BLOCK_SIZE"),
    (f"{_MAMBA}.ops.scatter_states", "_scatter_states_kernel", "BLOCK_SIZE"),
)
Arguments = Mapping[str, Any]
Corrupt = Callable[[Call, Any, Arguments], None]  # is given a kernel's result and its arguments


def install(binder: Binder) -> None:
    gdn = patchable(f"{_MAMBA}.gdn.qwen_gdn_linear_attn")
    mamba2 = patchable(f"{_MAMBA}.mamba_mixer2")
    k3 = patchable(f"{_K3}.kda")
    kda = patchable(f"{_K3}.ops.third_party.kda")
    follow = functools.partial(_follow, binder.injector)
    for module in (gdn, mamba2, k3, patchable(f"{_MAMBA}.gdn.kimi_gdn_linear_attn")):
        _note_layer(module)
        follow(module, "causal_conv1d_update", _convolved, "convolution")
        follow(module, "causal_conv1d_fn", lambda call, x, _: _convolved(call, x.T), "convolution")
        for name in {"gather_initial_states", "scatter_states"} & vars(module).keys():
            _accept_the_cpu(module, name)
    contexts = patchable("vllm.v1.worker.mamba_utils").MambaSpecDecodeGPUContext
    _accept_the_cpu(contexts, "compute_aligned_state_indices")

    for tile in _TILES:
        _widen_tile(*tile)
    patchable(f"{_MAMBA}.ops.mamba_ssm")._ssm_config_override = (64, 4)  # its tile, and warps

    # vLLM has a Triton port of this CUDA kernel, for AMD.
    ops = patchable("vllm._custom_ops")
    ops.fused_gdn_decode_post_conv_mtp = gdn.fused_gdn_decode_post_conv_mtp_triton
    follow(ops, "fused_gdn_decode_post_conv_mtp", _decoded)
    follow(gdn, "fused_recurrent_gated_delta_rule_packed_decode", _decoded)
    follow(gdn, "fused_sigmoid_gating_delta_rule_update", _decoded)
    follow(gdn, "fla_chunk_gated_delta_rule", _prefilled)
    follow(patchable(f"{_MAMBA}.ops.mamba_ssm"), "selective_state_update", _decoded)
    follow(mamba2, "mamba_chunk_scan_combined_varlen", _scanned)
    follow(kda, "fused_recurrent_kda_packed_decode", _decoded)
    follow(kda, "fused_recurrent_kda", _decoded)
    follow(kda, "chunk_kda_with_fused_gate", _prefilled)

    flashinfer = patchable("flashinfer.gdn_prefill")
    flashinfer.chunk_gated_delta_rule = binder.function(
        flashinfer.chunk_gated_delta_rule,
        "recurrent",
        recurrent.gdn_prefill,
        ignore=["output_final_state", "use_cp", "backend"],
    )
    k3._flashkda_prefill = binder.function(
        k3._flashkda_prefill, "recurrent", recurrent.kda_prefill, ignore=["workspace"]
    )
    ops.fused_kda_decode = binder.function(ops.fused_kda_decode, "recurrent", recurrent.kda_decode)
    norms = patchable("flashinfer.norm")  # Qwen3.5's
    norms.gemma_rmsnorm, norms.gemma_fused_add_rmsnorm = _gemma_norm, _add_and_gemma_norm


def _widen_tile(module: str, name: str, tile: str) -> None:
    """The interpreter pays for each program. These kernels mask what lies beyond their tensors."""
    kernel = getattr(patchable(module), name)
    run = kernel.run

    def widened(*args: Any, grid: Any, **given: Any) -> Any:
        if not callable(grid):
            grid = (-(-grid[0] // _WIDER), *grid[1:])
        return run(*args, grid=grid, **given | {tile: given[tile] * _WIDER})

    kernel.run = widened


def _gemma_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(input.float(), weight.shape, 1 + weight.float(), eps).to(input.dtype)


def _add_and_gemma_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    input.copy_(_gemma_norm(residual.add_(input), weight, eps))


def _follow(
    injector: Injector, module: Any, name: str, corrupt: Corrupt, leaf: str = "recurrent"
) -> None:
    """Makes a leaf of a function that runs as it is."""
    real = getattr(module, name)
    signature = inspect.signature(real)

    def execute(site: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def body(call: Call) -> Any:
            corrupt(call, result := real(*args, **kwargs), arguments)
            return result

        arguments = signature.bind(*args, **kwargs).arguments
        return injector.run(leaf, site, arguments, body)

    @functools.wraps(real)
    def entry(*args: Any, **kwargs: Any) -> Any:
        return graphs.launch(f"leaf::{leaf}", execute, sites.current_site(), args, kwargs)

    setattr(module, name, entry)
    setattr(patchable(real.__module__), real.__name__, entry)  # where a replay finds it


def _convolved(call: Call, output: Tensor, _: Arguments | None = None) -> None:
    call.corrupt(output, call.token_rows(len(output)))


def _decoded(call: Call, result: Any, arguments: Arguments) -> None:
    """Each kernel has its own names for the same things, and one or another axis of size 1."""

    def given(*names: str) -> Any:
        return next(arguments[name] for name in names if arguments.get(name) is not None)

    states = given("initial_state", "state")
    slots = given("ssm_state_indices", "state_indices", "state_batch_indices").flatten()
    output = result[0] if arguments.get("out") is None else arguments["out"]
    output = output.view(-1, *states.shape[1:3])
    call.corrupt(output, call.token_rows(len(output)), state=lambda row: states[slots[row]])


def _prefilled(call: Call, result: tuple[Tensor, Tensor], arguments: Arguments) -> None:
    recurrent.corrupt_prefill(call, result[0][0], arguments["cu_seqlens"], result[1])


def _scanned(call: Call, _: Any, arguments: Arguments) -> None:
    call.corrupt(arguments["out"], Rows(live=range(len(arguments["out"]))))


def _note_layer(module: Any) -> None:
    """KDA looks nothing up by name. But each layer's body asks for its state's layout."""
    is_conv_state_dim_first = module.is_conv_state_dim_first

    def noting() -> bool:
        caller: Any = inspect.currentframe()
        if prefix := getattr(caller.f_back.f_locals.get("self"), "prefix", None):
            sites.enter(prefix)
        return bool(is_conv_state_dim_first())

    module.is_conv_state_dim_first = noting


def _accept_the_cpu(owner: Any, name: str) -> None:
    """These launchers want a tensor on CUDA or an XPU. Passing for an XPU changes nothing else."""
    launcher = getattr(owner, name)
    setattr(owner, name, mock.patch.object(torch.Tensor, "is_xpu", True)(launcher))
