"""Writes a call as a script that runs without nanprobe, and its operands beside it.

The script's text comes from this package's own functions, and from numbers. No string of the
snapshot's enters it.
"""

import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from nanprobe import reference
from nanprobe.engines.profile import recorded_versions
from nanprobe.errors import NanprobeError, UnavailableError
from nanprobe.incident import Cause
from nanprobe.incident.files import replacing
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common import standalone
from nanprobe.operations.common.call import Call, Scalar
from nanprobe.operations.common.kernels import launch_as_tuned
from nanprobe.reference import agreement
from nanprobe.replay.runners import (
    at_full_size,
    compared_rows,
    named_kernel,
    prepare,
    recorded_kernel,
)

_TEMPLATE = '''\
"""Runs {kernel} on operands that nanprobe recorded. Needs torch, safetensors and {packages}.

The operands are in the file of the same name that ends in .operands.safetensors.
Exits with 1 if the fault reproduces, 0 if not, and 125 if the kernel cannot run.
"""

from __future__ import annotations

import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

SCALARS = {{
{scalars}}}
LAYOUTS = {{  # dtype, shape, strides, and address modulo 256
{layouts}}}


{functions}

def main() -> int:
    with safe_open(Path(__file__).with_suffix(".operands.safetensors"), "pt") as file:
        print("recorded with", ascii(file.metadata()))
        stored = {{name: file.get_tensor(name) for name in file.keys()}}
    if (device := {find_device}()) is None:
        raise RuntimeError("torch finds no GPU")
    operands = {{name: place(stored, name, device, *layout) for name, layout in LAYOUTS.items()}}
    outputs = {launch}
    rows, status = stored["judged_rows"], 0
    for name in {outputs!r}:
        values = outputs[name].cpu()[rows]
        if bad := rows[{judge}].tolist():
            print(f"reproduced: {{name}} has bad rows, {{len(bad)}} in all: {{bad[:16]}}")
            status = 1
    if not status:
        print("not reproduced from these operands; a race or hidden state is possible")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:
        traceback.print_exc()
        sys.exit(125)
'''


def operands_path(script: Path) -> Path:
    return script.with_suffix(".operands.safetensors")


def write_script(path: Path, record: Record, snapshot: Snapshot, backend: str | None) -> None:
    """Write a script for `backend` or the recorded kernel. That needs neither it nor a GPU."""
    try:
        kernel = named_kernel(backend, snapshot) if backend else None
        kernel = kernel or recorded_kernel(record, snapshot)
        snapshot = at_full_size(record, snapshot)[0]
        call, rows = prepare(kernel, record, snapshot)
        stored = call.stored | {"judged_rows": rows}
        outputs = [name for name in snapshot.outputs if name in ("output", "lse", *call.layouts)]
        judge: Callable[..., torch.Tensor] = call.is_bad
        check = f"{judge.__name__}(values)"
        if record.cause == Cause.MISMATCH:
            rows = reference.reach(snapshot, compared_rows(snapshot, rows)).exact
            stored |= {
                "judged_rows": rows,
                "expected": reference.evaluate(snapshot, rows)["output"],
            }
            tolerance = agreement.TOLERANCES[agreement.format_of(snapshot)]
            judge, outputs = standalone.disagrees, ["output"]
            check = f'disagrees(values, stored["expected"], {tolerance})'
    except UnavailableError as error:
        raise NanprobeError(
            f"No script can be written, because {error}. Share the snapshot instead."
        ) from None
    functions = _with_helpers(call.launch)
    functions += [kernel.find_device, standalone.place, judge]
    launch = f"{call.launch.__name__}(**operands, **SCALARS)"
    if "tactics" in stored:
        functions.append(launch_as_tuned)
        launch = f"launch_as_tuned({call.launch.__name__}, stored, operands | SCALARS)"
    text = _TEMPLATE.format(
        kernel=kernel.name,
        packages=" and ".join(kernel.packages),
        scalars="".join(
            f'    "{name}": {_literal(each)},\n' for name, each in call.scalars.items()
        ),
        layouts=_layouts(call),
        functions="\n\n".join(map(_source, functions)),
        find_device=kernel.find_device.__name__,
        launch=launch,
        outputs=outputs,
        judge=check,
    )
    with replacing(operands_path(path)) as operands, replacing(path) as script:
        # safetensors refuses tensors that share memory.
        copies = {name: each.contiguous().clone() for name, each in stored.items()}
        save_file(copies, operands, recorded_versions(record) or None)
        script.write_text(text, encoding="utf-8")


def _with_helpers(launch: Any) -> list[Callable[..., Any]]:
    """List a launch, the functions of its own module that it calls, and those that they call."""
    found = [launch]
    for function in found:
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        own = (e for e in named if inspect.isfunction(e) and e.__module__ == launch.__module__)
        found += [each for each in own if each not in found]
    return found


def _source(function: Callable[..., Any]) -> str:
    return re.sub(r"  # type: ignore.*", "", inspect.getsource(function))


def _layouts(call: Call) -> str:
    lines = []
    for name, layout in call.layouts.items():
        shape, strides = ([*map(int, each)] for each in (layout.shape, layout.strides))
        address = int(layout.address_mod_256)
        lines.append(f'    "{name}": ({layout.dtype}, {shape}, {strides}, {address}),\n')
    return "".join(lines)


def _literal(value: Scalar) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is not None and type(value) not in (bool, int, float):
        raise TypeError("only numbers may enter a script")
    return repr(value)
