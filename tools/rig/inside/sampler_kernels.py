"""Makes leaves of the sampler's kernels. Those in Triton still run, in its interpreter."""

from torch import Tensor
from vllm.platforms import current_platform

from rig.inside.binding import Binder, StandIn
from rig.inside.modules import patchable
from rig.inside.older import sampler as older
from rig.leaves import sampling
from rig.leaves.injection import Call, Rows


def install(binder: Binder) -> None:
    _top_k_top_p(binder)
    _logprobs(binder)
    if current_platform.is_cuda():
        _fused_samplers(binder)


def _fused_samplers(binder: Binder) -> None:
    module = patchable("flashinfer.sampling")
    stand_ins: dict[str, StandIn] = {
        "top_k_sampling_from_probs": sampling.top_k,
        "top_p_sampling_from_probs": sampling.top_p,
        "top_k_top_p_sampling_from_logits": sampling.top_k_top_p,
    }
    for name, stand_in in stand_ins.items():
        setattr(module, name, binder.function(getattr(module, name), "fused_sampler", stand_in))


def _top_k_top_p(binder: Binder) -> None:
    module = patchable("vllm.v1.sample.ops.topk_topp_sampler")
    real = module.apply_top_k_top_p_triton

    def run(
        call: Call, logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool
    ) -> Tensor:
        if call.has_defect("packed_rows"):
            packed = logits.as_strided(logits.shape, (logits.shape[1], 1))
            real(packed, k, p, has_topp_only_rows=has_topp_only_rows)
        else:
            logits = real(logits, k, p, has_topp_only_rows=has_topp_only_rows)
        call.corrupt(logits, Rows(live=range(len(logits))))
        return logits

    stand_in = older.top_k_top_p(real, binder.injector) if older.is_present(real) else run
    module.apply_top_k_top_p_triton = binder.function(real, "top_k_top_p", stand_in)


def _logprobs(binder: Binder) -> None:
    module = patchable("vllm.v1.worker.gpu.sample.logprob")
    real = module.compute_token_logprobs

    def run(call: Call, logits: Tensor, token_ids: Tensor) -> Tensor:
        logprobs: Tensor = real(logits, token_ids)
        call.corrupt(logprobs, Rows(live=range(len(logprobs))))
        return logprobs

    module.compute_token_logprobs = binder.function(real, "logprobs", run)
