"""`nanprobe.attach` on a small published model, beside two other ways to find a NaN."""

import contextlib
import copy
import functools
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import nanprobe
from bench.figures import Row, figure, paired, ratios, timed
from nanprobe.numerics.formats import dtype_name

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SECONDS = {1: 20, 128: 45}  # by the number of tokens


def rows() -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    for dtype in (torch.float32, torch.bfloat16):
        yield from compare(AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), _SECONDS)


def compare(model: nn.Module, seconds: dict[int, int]) -> Iterator[Row]:
    from transformers.debug_utils import DebugUnderflowOverflow

    names = ("`deep`", "`standard`", "untraced", "`isfinite` hooks", "DebugUnderflowOverflow")
    dtype = dtype_name(next(model.parameters()).dtype)
    models = {name: _twin(model) for name in names}
    for module in models[names[3]].modules():
        module.register_forward_hook(_check_finite)
    DebugUnderflowOverflow(models[names[4]])
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for level in names[:2]:
            stack.enter_context(nanprobe.attach(models[level], folder, level.strip("`")))
        stack.enter_context(torch.inference_mode())
        for tokens, limit in seconds.items():
            ids = torch.arange(tokens)[None] + 3
            calls = {name: timed(functools.partial(each, ids)) for name, each in models.items()}
            # The slow ones get rounds of their own, since each leaves the CPU's caches cold.
            close = paired({name: calls[name] for name in names[1:3]}, limit)
            del calls[names[1]]
            times = paired(calls, limit / 2)
            base = times.pop("untraced")
            costs = {name: ratios(each, base) for name, each in times.items()}
            ours, untraced = (
                ratios(close[names[1]], close["untraced"]),
                figure(close["untraced"], "ms"),
            )
            label = f"`attach` at `standard`, {dtype}, {tokens} token{'s' * (tokens > 1)}"
            yield Row(
                label,
                ours,
                1.1 if tokens == 1 else 1.03,
                beside={"untraced": untraced, **costs},
            )


def _twin(model: nn.Module) -> nn.Module:
    """With hooks of its own, and the same weights in the same memory."""
    shared = {id(each): each for each in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()


def _check_finite(module: nn.Module, _: Any, result: Any) -> None:
    output = result[0] if isinstance(result, tuple) else result
    if isinstance(output, torch.Tensor) and not output.isfinite().all():
        raise FloatingPointError(type(module).__name__)
