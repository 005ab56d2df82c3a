"""Stand-ins for SGLang's compiled kernels. One that is missing raises when called, by its name."""

import functools
import math
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rig import graphs
from rig.leaves.injection import Call, Injector
from rig.sglang import experts, steps, wrappers
from rig.sglang.patches import nothing, on_import, replace

_LAYERS, _OPS = "sglang.srt.layers", "sglang.kernels.ops"
_stand_ins: dict[str, Callable[..., Any]] = {}


class _Binary(ModuleType):
    """Stands for a module of the sgl_kernel package, or for one that nvcc would build."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if name not in _stand_ins:
                given = [tuple(x.shape) if isinstance(x, Tensor) else x for x in args]
                raise NotImplementedError(f"the rig has no stand-in for {name}{given}{[*kwargs]}")
            return _stand_ins[name](*args, **kwargs)

        return kernel


class _SglKernel:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name == "sgl_kernel.scalar_type":  # which is plain Python
            package = PathFinder.find_spec("sgl_kernel")
            return PathFinder.find_spec(
                name, package.submodule_search_locations if package else None
            )
        is_own = name.partition(".")[0] == "sgl_kernel"
        return ModuleSpec(name, self, is_package=True) if is_own else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Binary(spec.name)

    def exec_module(self, module: Any) -> None:
        module.weak_ref_tensor = Tensor.detach


def install(injector: Injector) -> None:
    def store(*pairs: Tensor, slots: Tensor) -> None:
        steps.leaf(injector, "cache_write", _store, slots, *pairs)

    def store_latents(
        cache: Tensor, slots: Tensor, latent: Tensor, rotary: Tensor, *_: Any
    ) -> None:
        store(cache, torch.cat([latent, rotary], -1), slots=slots)

    def rotate(
        self: Any, *given: Tensor, fused_set_kv_buffer_arg: Any = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        q, k = self.forward_native(*given[:3])
        if to := fused_set_kv_buffer_arg:  # on CUDA the one kernel also writes the cache
            store(to.k_buffer, k, to.v_buffer, to.value, slots=to.cache_loc)
        return q, k

    def merge(*parts: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = steps.leaf(injector, "merge", wrappers.merge, *parts[:4], math.e)
        return parts[4].copy_(output), parts[5].copy_(lse)

    plain: dict[str, Callable[..., Any]] = {
        "run_activation": _activate,
        "run_activation_filtered": lambda x, out, _ids, _step, name: _activate(x, out, name),
        "silu_and_mul": _activate,
        "clamp_position": lambda out, lengths: out.copy_((lengths - 1).clamp(min=0)),
    }
    _stand_ins.update({name: graphs.as_kernel(f"leaf::{name}", x) for name, x in plain.items()})
    _stand_ins.update(
        experts.install(injector),
        merge_state_v2=merge,
        is_arch_support_pdl=lambda: False,
        set_mla_kv_buffer=store_latents,
        store_cache=lambda k, v, keys, values, slots, *_: store(keys, k, values, v, slots=slots),
    )
    sys.meta_path.insert(0, _SglKernel())
    register_fake = torch.library.register_fake
    torch.library.register_fake = lambda name, *rest, **options: (  # of operators that do not exist
        nothing if str(name).startswith("sgl_kernel::") else register_fake(name, *rest, **options)
    )
    for loader in ("sglang.kernels.jit.utils.compile.loader", "sglang.jit_kernel.utils"):
        replace(loader, load_jit=lambda *marks, **_: _Binary(str(marks[0])))
    replace(f"{_LAYERS}.rotary_embedding.base", RotaryEmbedding__forward_cuda=rotate)
    replace(f"{_OPS}.gemm.tiny_gemm", _run=lambda x, w, out: out.copy_(x.float() @ w.float().T))
    replace("sglang.jit_kernel.deepseek_v4", linear_bf16_fp32=lambda x, w: x.float() @ w.float().T)
    replace(f"{_OPS}.gemm.fused_a_gemm", dsv3_fused_a_gemm=lambda a, b, **_: a @ b)
    replace(f"{_OPS}.layernorm.fused_eh_norm", fused_eh_norm=_two_norms)
    replace(f"{_OPS}.speculative.spec_tree", _is_cuda=False, _is_xpu=True)  # for its Triton kernels

    @on_import(f"{_LAYERS}.layernorm")
    def _(module: Any) -> None:
        module.RMSNorm.forward_cuda = module.RMSNorm.forward_native


def _store(call: Call, slots: Tensor, *pairs: Tensor) -> None:
    """Each pair is a cache and its new rows. Padding goes to slot 0, as it may on a GPU."""
    for cache, new in zip(pairs[::2], pairs[1::2], strict=True):
        rows = new.reshape(len(slots), -1).clone()
        call.corrupt(rows, call.token_rows(len(rows)))
        cache.view(len(cache), -1)[slots] = rows


def _activate(x: Tensor, out: Tensor, name: str = "silu") -> None:
    assert name == "silu"
    gate, up = x.float().chunk(2, -1)
    out.copy_(F.silu(gate) * up)


def _two_norms(x: Tensor, y: Tensor, x_weight: Tensor, y_weight: Tensor, eps: float) -> Tensor:
    norm = functools.partial(F.rms_norm, normalized_shape=x_weight.shape, eps=eps)
    return torch.cat([norm(x, weight=x_weight), norm(y, weight=y_weight)], -1)
