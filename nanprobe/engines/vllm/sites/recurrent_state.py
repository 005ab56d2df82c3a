"""Recurrent layers' state: whose is scanned or copied before a step, and how a snapshot gets it.

A request's state is tens of megabytes over all layers, so not every one can be scanned in every
step, and only one layer's can be copied.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanprobe.device import layout
from nanprobe.device.operands import OperandTable
from nanprobe.device.states import Requests, StateShape, StateSurvey, peaks_of
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.recurrent import RECURRENT
from nanprobe.operations.recurrent.requests import requests_of
from nanprobe.operations.spec import Keep, Operand
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

ONE_PAGE = 1 << 30  # a page size at which every request has a single page
# These reach the arena, and `tidy` turns them into the operation's own.
_RAW = (
    Operand("new_conv_state", Role.CACHE, Keep.PAGES),
    Operand("findings", Role.INDEX, Keep.TABLE),
    Operand("kept", Role.CACHE, Keep.KEYS),
    Operand("kept_starts", Role.INDEX, Keep.KEY_STARTS),
)
OPERANDS = OperandTable([*RECURRENT.operands, *_RAW])
_SCANNED_BYTES = 64 << 20  # of decodes' state in a step
_ARENA_SHARE = 8  # the copies take this fraction of `arena_size`, besides the arena


def can_be_followed(plan: Plan) -> bool:
    """ReplaySSM and RecoverSSM keep a part of the state elsewhere, and older runners all of it."""
    cache, model_state = plan.config.cache_config, getattr(plan.runner, "model_state", None)
    return (
        hasattr(model_state, "prefix_caching")
        and hasattr(model_state, "num_accepted_tokens_gpu")
        and not (cache.use_replayssm or cache.use_kda_recoverssm)
    )


class Layer:
    """One layer's `Store`."""

    def __init__(self, plan: Plan, module: Any) -> None:
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        self.module, self._runner = module, plan.runner
        self._has_channels_first = is_conv_state_dim_first()
        self._moves = bool(plan.config.cache_config.enable_prefix_caching)
        self._group: int | None = None

    @property
    def has_cache(self) -> bool:
        """There is none while vLLM profiles."""
        return len(getattr(self.module, "kv_cache", ())) > 1 and self.state.numel() > 0

    @property
    def state(self) -> Tensor:
        state: Tensor = self.module.kv_cache[1]
        return state

    @property
    def conv(self) -> Tensor:
        conv: Tensor = self.module.kv_cache[0]
        return conv.mT if self._has_channels_first else conv

    @property
    def table(self) -> Tensor:
        table: Tensor = self._runner.block_tables.input_block_tables[self._own_group()]
        return table

    @property
    def tokens_per_slot(self) -> int:
        size: int = self._runner.block_tables.block_sizes[self._own_group()]
        return size if self._moves else ONE_PAGE

    def shape(self) -> StateShape:
        conv_dtype, state_dtype = self.module.get_state_dtype()
        channels, _, taps = self.module.conv1d.weight.shape
        state = tuple(self.module.get_state_shape()[1])
        return StateShape(state, state_dtype, (taps - 1, channels), conv_dtype)

    def _own_group(self) -> int:
        if self._group is None:
            groups = enumerate(self._runner.kv_cache_config.kv_cache_groups)
            self._group = next(at for at, each in groups if self.module.prefix in each.layer_names)
        return self._group


class _Prefills(NamedTuple):
    step: Step
    requests: Requests
    first: int
    peaks: Tensor


class States:
    def __init__(self, plan: Plan, modules: Sequence[Any]) -> None:
        self._plan = plan
        self._runner: Any = plan.runner
        self.layers = [Layer(plan, module) for module in modules]
        self.sites: list[Site] = []  # one for each layer
        [shape] = {layer.shape() for layer in self.layers}
        settings, sizes = plan.settings, (len(modules), plan.runner.max_num_reqs)
        self._survey = survey = StateSurvey(
            plan.runner.device, settings.kernels, shape, *sizes, settings.arena_size // _ARENA_SHARE
        )
        self._own = [
            {"findings": findings, "kept": survey.kept, "kept_starts": starts}
            for findings, starts in zip(survey.findings, survey.kept_starts, strict=True)
        ]
        # The writer thread sets these two after a hit.
        self._scanned_decodes = max(1, _SCANNED_BYTES // (shape.bytes * len(modules)))
        self._kept_layer: int | None = None
        self._prefills: _Prefills | None = None
        # By then a cached prefix's state has been copied to the slot that the step reads.
        observe(self._runner.model_state, "preprocess_state", after=self._before_forward)

    def keep(self, layer: int, snapshot: Snapshot) -> None:
        """Copy this layer's state from now on, and scan everyone's if a hit request's was not."""
        self._kept_layer = layer
        peaks = snapshot.operand("state_peaks").tensor
        hit = requests_of(snapshot, snapshot.bad_row_numbers)
        if any(each.context > 0 and (peaks[each.place] < 0).any() for each in hit):
            self._scanned_decodes = self._runner.max_num_reqs

    def around(
        self, index: int, call: Mapping[str, Tensor | None], overwrites_input: bool
    ) -> dict[str, Tensor | None]:
        """Add what a snapshot needs to the operands of a call that has just run."""
        layer, output, buffers = self.layers[index], call["output"], self._runner.input_buffers
        if output is None or not layer.has_cache:
            return {}
        operands: dict[str, Tensor | None] = {"output": output}
        if (prefills := self._prefills) and prefills.step is self._plan.step:
            peaks = operands["new_state_peaks"] = prefills.peaks[: len(output)]
            self._survey.scan_after(layer, index, prefills.requests, prefills.first, peaks)
        operands |= {**call, **self._own[index]}
        operands |= {"seq_lens": buffers.seq_lens, "query_start_loc": buffers.query_start_loc}
        return operands | {"new_conv_state": layer.conv[:, None] if overwrites_input else None}

    def _before_forward(self, _: None, input_batch: InputBatch, *__: Any, **___: Any) -> None:
        if (step := self._plan.step) is None:
            return
        count, prefills = input_batch.num_reqs, np.flatnonzero(step.batch.prefilling)
        # New requests come last in a batch. Their states are the likeliest to be bad, since a
        # prefill or the prefix cache supplied them.
        first = max(0, count - len(prefills) - self._scanned_decodes)
        layer, kept = self._to_keep(step, count)
        first = min([first, *prefills[:1].tolist(), *kept[:1]])
        requests = Requests(
            count,
            input_batch.seq_lens,
            input_batch.query_start_loc,
            self._runner.model_state.num_accepted_tokens_gpu,
            input_batch.idx_mapping,
            self._plan.seams.mapped_blocks(),
        )
        self._survey.scan_before(self.layers, requests, first, layer, kept)
        if len(prefills):
            state = self.layers[0].state
            peaks = state.new_zeros(step.batch.padded_tokens, state.shape[1])
            self._prefills = _Prefills(step, requests, int(prefills[0]), peaks)

    def _to_keep(self, step: Step, count: int) -> tuple[int, range]:
        """Choose a layer and its requests. A capture or an audit goes before an earlier hit."""
        newest = range(max(0, count - self._survey.room), count)
        wanted = step.ticket.tokens if step.ticket else {}
        for layer, site in enumerate(self.sites if wanted else ()):
            if site.index not in wanted:
                continue
            if wanted[site.index] is not None:
                return layer, newest
            ends = np.cumsum(step.batch.query_lens)  # an audit gets the request of one row
            place = int(np.searchsorted(ends, step.number * layout.ROW_PICKER % ends[-1], "right"))
            return layer, range(place, place + 1)
        return (0, range(0)) if self._kept_layer is None else (self._kept_layer, newest)

    def tidy(self, snapshot: Snapshot, count: int) -> Snapshot:
        """Turn the buffers into the operation's operands, for a step of `count` requests."""
        tensors, shape = dict(snapshot.tensors), self._survey.shape
        raw = {name: tensors.pop(name, None) for name in (*(x.name for x in _RAW), "block_ids")}
        findings = snapshot.operand("findings").tensor[:count]
        starts = snapshot.operand("query_start_loc").tensor[: count + 1]
        lengths = snapshot.operand("seq_lens").tensor[:count]
        is_scanned = findings[:, layout.SCANNED_AT] == lengths
        bits = findings[:, layout.CONV_PEAK :].where(is_scanned[:, None], -1)

        kept = raw["kept"] or Saved(torch.zeros(0, 1, shape.bytes, dtype=torch.uint8), Role.CACHE)
        places = snapshot.operand("kept_starts").tensor[: count + 1].long()
        is_kept = (places.diff() > 0) & torch.isin(places[:-1], kept.row_numbers())
        is_kept &= (bits >= 0).all(1)
        state, conv = shape.unpack(kept.take(places[:-1][is_kept])[:, 0])
        made = {
            "query_start_loc": starts,
            "seq_lens": lengths,
            "state": state,
            "conv_state": conv,
            "state_index": (is_kept.cumsum(0) - 1).where(is_kept, -1),
            "state_peaks": peaks_of(bits[:, 1:], shape.state_dtype),
            "conv_state_peak": peaks_of(bits[:, 0], shape.conv_dtype),
        }
        for name, tensor in made.items():
            packed = tensor.clone(memory_format=torch.contiguous_format)
            tensors[name] = Saved(packed, RECURRENT.operand(name).role)
        own = snapshot.scalars.keys() - {"page_size", "bad_block_ids"}
        tidied = replace(
            snapshot,
            tensors=tensors,
            scalars={name: snapshot.scalars[name] for name in own},
            omitted=[name for name in snapshot.omitted if name != "kept"],
        )
        if raw["new_conv_state"] and raw["block_ids"]:
            pages = zip(raw["block_ids"].tensor.tolist(), raw["new_conv_state"].tensor, strict=True)
            _restore_input(tidied, dict(pages), findings[:, layout.STATE_SLOT].tolist())
        return tidied


def _restore_input(snapshot: Snapshot, pages: dict[int, Tensor], slots: list[int]) -> None:
    """Put back the rows of `x` that a decode convolved in place. The state has the newest inputs.

    A prefill leaves its last input in the last token that the convolution reads. A decode leaves
    its first there, and those of its draft tokens after it.
    """
    x, last = snapshot.operand("x"), snapshot.operand("conv_state").tensor.shape[1] - 1
    for request in requests_of(snapshot, x.row_numbers()):
        rows = x.tensor[request.rows.start - x.first_row : request.rows.stop - x.first_row]
        if not slots[request.place] or slots[request.place] not in pages:
            continue
        inputs = pages[slots[request.place]][0, last:].to(rows.dtype)
        is_intact = torch.equal(as_integers(rows[-1]), as_integers(inputs[0]))
        if not is_intact and len(rows) <= len(inputs):
            rows.copy_(inputs[: len(rows)])
