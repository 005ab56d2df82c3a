"""The experts that ktransformers runs on the CPU.

Their input is scanned too, since kt-kernel's quantiser can turn a NaN into a finite value. Their
weights live in C++, so a snapshot has them as the checkpoint on disk does.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.engines.sglang.sites.expert_format import ExpertFormat
from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations.moe import routing
from nanprobe.tracer.site import Site

_ARGUMENTS = {
    "w1": "w13_weight_packed",
    "w1_scale": "w13_weight_scale",
    "w2": "w2_weight_packed",
    "w2_scale": "w2_weight_scale",
}
_PARTS = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
_DTYPES = {"I32": torch.int32, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_EXPERT = re.compile(r"\blayers\.(\d+)\.\w+\.experts\.(.+)")


class CpuExperts:
    def __init__(self, plan: Plan, gpu_site: Site, method: Any, form: ExpertFormat) -> None:
        self._method, self._config = method, method.kt_config
        self._output: Tensor | None = None
        scalars = form.routing_scalars()
        is_deferred = bool(self._config.max_deferred_experts_per_token)
        self._site = Site(
            f"{gpu_site.name}.cpu",
            gpu_site.operation,
            backend := f"kt-kernel {self._config.method}, CPU experts",
            operands=gpu_site.operands,
            scalars=scalars
            | {
                "kernel": backend,
                "has_some_experts": True,
                "layout": "int4.plain" if self._config.method == "RAWINT4" else "unknown",
                "arguments": _ARGUMENTS,
                "local_experts": scalars["experts"],
                "has_8_bit_activations": True,  # on most CPUs
            },
            weights=lambda _: form.routing_weights(),
            refine=self._without_gpu_experts,
            finish=self._with_weights,
            group=gpu_site.group,
            unkept=("the experts that the layer before deferred to this one",) * is_deferred,
        )
        plan.add(self._site)
        has_adapter = getattr(method, "kt_expert_lora_enabled", False)  # in the fork
        waits = "sync_forward_inference" if has_adapter else "sync_forward"
        observe(method.wrapper, waits, after=self._note_output)
        if has_adapter:
            self._site.unkept += ("the experts' LoRA adapter",)

    @property
    def has_run(self) -> bool:
        return self._output is not None

    def probe(self, inputs: dict[str, Tensor]) -> None:
        """Call it on the model's stream, once that has waited for the CPU."""
        output, self._output = self._output, None
        if output is not None:
            self._site.probe({"output": output, **inputs})

    def _note_output(self, output: Tensor, *_: Any, **__: Any) -> None:
        self._output = output

    def _without_gpu_experts(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        if not (saved := snapshot.tensors.get("topk_ids")):
            return site, snapshot
        mask = getattr(self._method, "gpu_experts_mask", None)  # the fork's, which is on the host
        on_gpu = torch.arange(self._method.num_gpu_experts) if mask is None else mask.nonzero()
        ids = saved.tensor.masked_fill(torch.isin(saved.tensor, on_gpu), -1)
        tensors = snapshot.tensors | {"topk_ids": replace(saved, tensor=ids)}
        return site, replace(snapshot, tensors=tensors)

    def _with_weights(self, snapshot: Snapshot) -> Snapshot:
        """Add the experts of one bad row. That row decides the cause."""
        tensors = dict(snapshot.tensors)
        try:
            if snapshot.scalars["layout"] == "unknown":
                raise UnavailableError
            by_row = (each for each in routing.experts_of_bad_rows(snapshot).values() if each)
            for expert, name in itertools.product(next(by_row, ()), _ARGUMENTS.values()):
                matrix, _, ending = name.partition("_")
                parts = [self._read(f"{expert}.{part}.{ending}") for part in _PARTS[matrix]]
                tensors[f"experts.{expert}.{name}"] = Saved(torch.cat(parts), Role.WEIGHT)
        except (UnavailableError, OSError, KeyError, ValueError):
            return replace(snapshot, omitted=[*snapshot.omitted, "the CPU experts' weights"])
        return replace(snapshot, tensors=tensors)

    def _read(self, name: str) -> Tensor:
        """safetensors would hold the GIL while it waits for the disk, and so stall serving."""
        path, start, entry = _entries(self._config.weight_path, self._config.layer_idx)[name]
        first, stop = entry["data_offsets"]
        with path.open("rb") as file:
            file.seek(start + first)
            file.readinto(data := bytearray(stop - first))
        return torch.frombuffer(data, dtype=_DTYPES[entry["dtype"]]).view(entry["shape"])


@functools.lru_cache(maxsize=2)
def _entries(folder: str, layer: int) -> dict[str, tuple[Path, int, dict[str, Any]]]:
    """Find each tensor of a layer's experts: its file, where the file's data starts, its entry."""
    found = {}
    for path in Path(folder).rglob("*.safetensors"):
        with path.open("rb") as file:
            header = file.read(size := int.from_bytes(file.read(8), "little"))
        for name, entry in json.loads(header).items() if b"layers.%d." % layer in header else ():
            if (match := _EXPERT.search(name)) and int(match[1]) == layer:
                found[match[2]] = path, 8 + size, entry
    return found
