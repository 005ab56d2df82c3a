"""A site for each block of a layer that is neither attention nor routed experts.

That is an MLP, a shared expert, or any block of an unknown make, such as a recurrent one. The probe
takes the result of its closing GEMM, and so comes before the all-reduce.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from nanprobe.engines.common.classes import is_a
from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.operations import dense
from nanprobe.operations.spec import Operation
from nanprobe.tracer.site import Site

_GATED_MLP = {"gate_up_proj", "act_fn", "down_proj"}


def watch(plan: Plan, path: str, block: nn.Module) -> None:
    """Add a site, unless the module is a lone layer, such as a norm."""
    linears = [each for each in block.modules() if is_a(each, "LinearBase", "Linear")]
    closing = [each for each in linears if is_a(each, "RowParallelLinear")]
    if len(linears) < 2 and not closing:
        return
    has_ranks = plan.parallel.tp_group.world_size > 1
    if block in linears or isinstance(block, nn.ModuleList | nn.ModuleDict):
        plan.skip(path, f"there is no site for a {type(block).__name__}")
    elif has_ranks and plan.arguments.get("moe_dense_tp_size") == 1:
        plan.skip(path, "under --moe-dense-tp-size 1, its rows may not be the batch's tokens")
    else:
        _Block(plan, path, block, closing[0] if len(closing) == 1 else None, has_ranks)


class _Block:
    def __init__(
        self, plan: Plan, path: str, block: nn.Module, closing: Any, has_ranks: bool
    ) -> None:
        self._plan, self._has_ranks = plan, has_ranks
        self._given: list[Tensor | None] = []  # the input, until the probe has taken it
        operation = _operation_of(block)
        is_mlp = operation is not dense.MIXER
        self._unseen = () if is_mlp else ("any cache or state that earlier steps left",)
        backend = closing.quant_method if is_mlp and closing is not None else block
        self._site = site = Site(
            path,
            operation,
            type(backend).__name__,
            scalars={"unmodelled": ["LoRA adapters"] * bool(plan.arguments.get("enable_lora"))},
            weights=lambda _: dict(block.named_parameters()),
            expects_poison=not is_mlp,
            group=path,
        )
        plan.add(site)
        observe(block, "forward", before=self._enter, after=self._leave, always=self._given.clear)
        if closing is not None:
            observe(closing.quant_method, "apply", after=self._after_gemm)
        self._closing = closing

    def _enter(self, *args: Any, **kwargs: Any) -> None:
        self._given.append(next(filter(_has_rows, (*args, *kwargs.values())), None))

    def _after_gemm(self, output: Tensor, layer: nn.Module, *_: Any, **__: Any) -> None:
        if layer is self._closing:
            self._probe(output, ())

    def _leave(self, result: Any, *_: Any, **__: Any) -> None:
        """Some fused kernels go round the closing GEMM, and some blocks have none."""
        output = result[0] if isinstance(result, tuple) else result
        self._probe(output, ("the other ranks' parts of the output",) * self._has_ranks)

    def _probe(self, output: Any, unseen: tuple[str, ...]) -> None:
        if self._given and _has_rows(output):
            given, branches = self._given.pop(), self._plan.branches
            given = None if given is None or len(given) != len(output) else branches.original(given)
            # It stays, since a graph that was captured this way runs no Python.
            self._site.unkept = max(self._site.unkept, self._unseen + unseen, key=len)
            branches.await_turn()
            self._site.probe({"output": output, "input": given})


def _operation_of(block: Any) -> Operation:
    """A block counts as a mixer unless it is plainly an MLP, since a mixer may have a state."""
    names = {name for name, _ in block.named_children()}
    if not names >= _GATED_MLP - {"act_fn"}:
        return dense.MIXER
    layers = block.gate_up_proj, block.down_proj
    is_plain = (
        names == _GATED_MLP
        and type(block.act_fn).__name__ == "SiluAndMul"
        and all(is_a(getattr(x, "quant_method", None), "UnquantizedLinearMethod") for x in layers)
        and not any(type(value) is float for value in vars(block).values())  # a limit or a factor
    )
    return dense.GATED_MLP if is_plain else dense.MLP


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() == 2
