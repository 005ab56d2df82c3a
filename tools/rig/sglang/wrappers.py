"""FlashInfer's four planned wrappers and its merge, in plain PyTorch.

Each call is first bound to the real method's parameters, so one that FlashInfer would refuse fails
here too. Pages hold one token, and log-sum-exps are in base 2.
"""

import functools
import importlib
import inspect
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rig.leaves.injection import Call, Injector, Rows
from rig.sglang import steps
from rig.sglang.patches import on_import

_Keys = Callable[[slice], tuple[Tensor, Tensor]]  # gets a request's span of the plan's keys


class _Wrapper:
    injector: Injector
    real: Any  # FlashInfer's class
    # SGLang's faster ways to plan reach for these.
    _float_workspace_buffer = _int_workspace_buffer = _pin_memory_int_workspace_buffer = None
    _custom_mask_buf = None
    _window_left = -1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._given = self._bound("__init__", args, kwargs)
        self.is_cuda_graph_enabled = bool(self._given.get("use_cuda_graph"))
        self._queries: list[int] = []
        self._keys: list[int] = []

    def _bound(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = _signature(getattr(self.real, method)).bind(self, *args, **kwargs).arguments
        return dict(bound) | dict(bound.get("kwargs", {}))

    def _attend(
        self, call: Call, q: Tensor, out: Tensor, keys_of: _Keys, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        lse, requests = torch.full(q.shape[:2], -math.inf), []
        spans = zip(*map(itertools.pairwise, (self._queries, self._keys)), strict=True)
        for (start, stop), span in (each for each in spans if each[0][0] < each[0][1]):
            keys, values = (
                each.float().repeat_interleave(q.shape[1] // each.shape[1], 1)
                for each in keys_of(slice(*span))
            )
            keys, values = (
                keys * (options.get("k_scale") or 1),
                values * (options.get("v_scale") or 1),
            )
            for row in range(start, stop):  # a row does not read the keys that it may not see
                newest = len(keys) - (stop - row)
                last = newest + 1 if options.get("causal") else len(keys)
                window = options.get("window_left", -1)
                seen = slice(max(newest - window, 0) if window >= 0 else 0, last)
                scores = (
                    torch.einsum("hd,khd->hk", q[row].float(), keys[seen]) * options["sm_scale"]
                )
                if cap := options.get("logits_soft_cap"):
                    scores = (scores / cap).tanh() * cap
                out[row] = torch.einsum("hk,khd->hd", scores.softmax(1), values[seen])
                lse[row] = scores.logsumexp(1) / math.log(2)
            requests.append((stop - 1, len(keys)))
        live = call.token_rows(len(q))
        rows = Rows(requests=[x for x in requests if x[0] in live.live], padding=live.padding)
        call.corrupt(out, rows, "new_tokens" if options.get("causal") else "context", lse)
        return out, lse


class _Mla(_Wrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kv_indices_buf = self._given.get("kv_indices")
        self._qo_indptr_buf, self._kv_indptr_buf, self._kv_len_arr_buf = (
            self._given.get(name) for name in ("qo_indptr", "kv_indptr", "kv_len_arr")
        )
        self._cached_module = SimpleNamespace(plan=lambda *given: self._schedule(*given[3:5]))

    def plan(self, *args: Any, **kwargs: Any) -> None:
        given = self._bound("plan", args, kwargs)
        assert given["page_size"] == 1
        if self.is_cuda_graph_enabled and self._kv_indices_buf is not None:
            self._kv_indices_buf[: len(given["kv_indices"])] = given["kv_indices"]
        else:
            self._kv_indices_buf = given["kv_indices"]
        self._causal, self._sm_scale = given["causal"], given["sm_scale"]
        self._schedule(given["qo_indptr"], given["kv_indptr"])

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = self._bound("run", args, kwargs)
        operands = (given[name] for name in ("q_nope", "q_pe", "ckv_cache", "kpe_cache", "out"))
        name = "prefill" if self._causal else "decode"
        result = steps.leaf(self.injector, name, self._run, *operands)
        return result if given.get("return_lse") else result[0]

    def _schedule(self, queries: Tensor, keys: Tensor) -> None:
        self._queries, self._keys = queries.tolist(), keys.tolist()

    def _run(
        self, call: Call, q_nope: Tensor, q_pe: Tensor, latent: Tensor, rotary: Tensor, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        def keys_of(span: slice) -> tuple[Tensor, Tensor]:
            assert self._kv_indices_buf is not None
            slots = self._kv_indices_buf[span]
            return torch.cat([latent[slots], rotary[slots]], -1), latent[slots]

        options = {"causal": self._causal, "sm_scale": self._sm_scale}
        return self._attend(call, torch.cat([q_nope, q_pe], -1), out, keys_of, options)


class _Ragged(_Wrapper):
    leaf = "prefill"
    _paged_kv_indices_buf: Tensor | None = None

    def plan(self, *args: Any, **kwargs: Any) -> None:
        given = self._bound("plan", args, kwargs)
        self._queries, self._keys = given["qo_indptr"].tolist(), given["kv_indptr"].tolist()

    def begin_forward(self, *args: Any, **kwargs: Any) -> None:
        self.plan(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward_return_lse(*args, **kwargs)[0]

    def forward_return_lse(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        given = self._bound("forward", args, kwargs)
        k, v = given.get("paged_kv_cache") or (given["k"], given["v"])
        options = {name: x for name, x in given.items() if isinstance(x, int | float)}
        arguments = given["q"], k, v, options
        result: tuple[Tensor, Tensor] = steps.leaf(self.injector, self.leaf, self._run, *arguments)
        return result

    def _run(
        self, call: Call, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        def keys_of(span: slice) -> tuple[Tensor, Tensor]:
            rows = span if self._paged_kv_indices_buf is None else self._paged_kv_indices_buf[span]
            return k[rows].reshape(-1, *k.shape[-2:]), v[rows].reshape(-1, *v.shape[-2:])

        return self._attend(call, q, q.new_zeros(*q.shape[:2], v.shape[-1]), keys_of, options)


class _Paged(_Ragged):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        names = "paged_kv_indices_buf", "paged_kv_indices_buffer"
        self._paged_kv_indices_buf = next((self._given[x] for x in names if x in self._given), None)

    def plan(self, *args: Any, **kwargs: Any) -> None:
        given = self._bound("plan", args, kwargs)
        assert (given["page_size"], given.get("custom_mask")) == (1, None)
        self._queries, self._keys = given["qo_indptr"].tolist(), given["paged_kv_indptr"].tolist()
        self._paged_kv_indices_buf = given["paged_kv_indices"]


class _Decode(_Paged):
    leaf = "decode"

    def plan(self, *args: Any, **kwargs: Any) -> None:
        self._bound("plan", args, kwargs)
        self.plan_quickly(*args)

    def plan_quickly(self, starts: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
        self._queries, self._keys = list(range(len(starts))), starts.tolist()
        self._paged_kv_indices_buf = slots


def merge(
    call: Call, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, base: float
) -> tuple[Tensor, Tensor]:
    sums = torch.stack([a_lse, b_lse]) * math.log(base)
    shares = sums.softmax(0)[..., None]
    output = (a * shares[0] + b * shares[1]).to(a.dtype)
    call.corrupt(output, call.token_rows(len(output)))
    return output, sums.logsumexp(0) / math.log(base)


def install(injector: Injector) -> None:
    stand_ins = {
        "BatchMLAPagedAttentionWrapper": _Mla,
        "BatchPrefillWithRaggedKVCacheWrapper": _Ragged,
        "BatchPrefillWithPagedKVCacheWrapper": _Paged,
        "BatchDecodeWithPagedKVCacheWrapper": _Decode,
    }
    _Wrapper.injector = injector

    @on_import("flashinfer")
    def _(flashinfer: Any) -> None:
        for name, stand_in in stand_ins.items():
            stand_in.real = getattr(flashinfer, name)
            setattr(flashinfer, name, stand_in)
        flashinfer.fast_decode_plan = _Decode.plan_quickly
        cascade: Any = importlib.import_module("flashinfer.cascade")
        cascade.merge_state = lambda *parts: steps.leaf(injector, "merge", merge, *parts, 2)


_signature = functools.cache(inspect.signature)
