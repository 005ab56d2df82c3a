"""Writes a call as a script that runs without nanprobe, and is also a pytest test.

The script's text comes from this package's own functions, and from numbers. Of the snapshot's
strings, only a version enters it, and only if it looks like one.
"""

import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from nanprobe.engines.profile import recorded_versions
from nanprobe.errors import NanprobeError, UnavailableError
from nanprobe.incident.files import replacing
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common import standalone
from nanprobe.operations.common.call import Call, Kernel, Scalar
from nanprobe.operations.common.kernels import launch_as_tuned
from nanprobe.operations.common.reference import fitting
from nanprobe.replay.builds import describe_build, describe_needs
from nanprobe.replay.expected import Expected, condensed, expected_results
from nanprobe.replay.inline import Speller
from nanprobe.replay.randomness import drawn_weights
from nanprobe.replay.runners import at_full_size, named_kernel, prepare, recorded_kernel

_LONGEST_INLINE = 45_000  # characters, which leaves a report room within GitHub's limit
_TEMPLATE = '''\
"""{docstring}
"""

from __future__ import annotations

import sys
import traceback
import unittest
from typing import Any

import torch

SCALARS = {{
{scalars}}}
LAYOUTS = {{  # dtype, shape, strides, and address modulo 256
{layouts}}}


def test_kernel() -> None:
    problems = find_problems()
    assert not problems, "; ".join(problems)


def find_problems() -> list[str]:
    if (device := {find_device}()) is None:
        raise unittest.SkipTest("torch finds no GPU")
    stored, problems = load(), []
    operands = {{name: place(stored, name, device, *layout) for name, layout in LAYOUTS.items()}}
{body}
    return problems


{functions}

def load() -> dict[str, torch.Tensor]:
{load}


{packed}if __name__ == "__main__":
    try:
        found = find_problems()
    except Exception:
        traceback.print_exc()
        sys.exit(125)
    for each in found:
        print("reproduced:", each)
    if not found:
        print("not reproduced from these operands; a race or hidden state is possible")
    sys.exit(1 if found else 0)
'''
_FROM_FILE = """\
    from pathlib import Path

    from safetensors.torch import load_file

    return load_file(Path(__file__).with_suffix(".operands.safetensors"))"""
_PARAGRAPH = textwrap.TextWrapper(96, break_on_hyphens=False)
_Function = Callable[..., Any]


@dataclass(frozen=True)
class Script:
    text: str
    operands: dict[str, Tensor] | None  # for the file beside it, unless the text makes them
    why_no_reference: str | None


def operands_path(script: Path) -> Path:
    return script.with_suffix(".operands.safetensors")


def write_script(path: Path, record: Record, script: Script) -> None:
    with replacing(path) as temporary:
        temporary.write_text(script.text, encoding="utf-8")
        if script.operands is not None:
            with replacing(operands_path(path)) as operands:
                # safetensors refuses tensors that share memory.
                copies = {name: x.contiguous().clone() for name, x in script.operands.items()}
                save_file(copies, operands, recorded_versions(record) or None)


def make_script(record: Record, snapshot: Snapshot, backend: str | None = None) -> Script:
    """Make a script for `backend` or the recorded kernel. That needs neither it nor a GPU."""
    try:
        kernel = named_kernel(backend, snapshot) if backend else recorded_kernel(record, snapshot)
        with fitting():
            writer = _Writer(kernel, record, at_full_size(record, snapshot)[0])
            if (weights := drawn_weights(record, snapshot)) is not None:
                script = writer.script(Speller(snapshot, weights))
                if len(script.text) <= _LONGEST_INLINE:
                    return script
            return writer.script(None)
    except UnavailableError as error:
        raise NanprobeError(
            f"No script can be written, because {error}. Share the snapshot instead."
        ) from None


class _Writer:
    def __init__(self, kernel: Kernel, record: Record, snapshot: Snapshot) -> None:
        self._kernel, self._record = kernel, record
        self._name = f"the {operation_of(snapshot).name} kernel {kernel.name}"
        self._call, self._rows = call, rows = prepare(kernel, record, snapshot)
        self._outputs = [x for x in snapshot.outputs if x in ("output", "lse", *call.layouts)]
        names = (*call.scalars, *call.layouts, *call.stored, *call.views)
        if not all(re.fullmatch(r"[\w.]+", name, re.ASCII) for name in names):
            raise UnavailableError("an operand's name is not a plain one")
        self._expected: dict[str, Expected] = {}
        self._why: str | None = None
        try:
            self._expected = expected_results(snapshot, call, rows, self._outputs)
        except UnavailableError as error:
            self._why = str(error)

    def script(self, speller: Speller | None) -> Script:
        call, expected = self._call, self._expected
        if speller:
            expected = {name: condensed(each) for name, each in expected.items()}
        checks = {"judged_rows": self._rows}
        for name, each in expected.items():
            parts = {"rows": each.rows, "expected": each.values, "allowed": each.allowed}
            parts |= {} if each.tokens is None else {"tokens": each.tokens}
            checks |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        load = _inline(call, checks, speller) if speller else _FROM_FILE
        body = "\n".join([*_launching(call), *self._judging(expected)])
        builds = [call.builds.vllm, call.builds.upstream] if call.builds else []
        named = [call.launch, *builds, launch_as_tuned, call.is_bad, *vars(standalone).values()]
        called: list[_Function] = [x for x in named if inspect.isfunction(x) and _mentions(body, x)]
        called += [
            self._kernel.find_device,
            standalone.place,
            *(speller.functions if speller else []),
        ]
        text = _TEMPLATE.format(
            docstring="\n\n".join(map(_PARAGRAPH.fill, self._docstring(bool(speller)))),
            scalars="".join(f'    "{name}": {_literal(x)},\n' for name, x in call.scalars.items()),
            layouts=_layouts(call),
            find_device=self._kernel.find_device.__name__,
            body=textwrap.indent(body, "    "),
            functions="\n\n".join(map(_source, _with_helpers(called))),
            load=load,
            packed=f"{speller.packed()}\n" if speller else "",
        )
        return Script(text, None if speller else call.stored | checks, self._why)

    def _docstring(self, is_inline: bool) -> Iterator[str]:
        operands = (
            "random operands, in the shapes and strides of a call that failed"
            if is_inline
            else "recorded operands, from the file of this name that ends in .operands.safetensors"
        )
        yield f"Tests {self._call.title or self._name} on {operands}."
        needs = describe_needs(self._kernel, self._call, "NumPy" if is_inline else "safetensors")
        yield f"{describe_build(self._record, self._kernel)} {needs}".lstrip()
        if "output" in self._expected:
            tolerance = f"{self._expected['output'].tolerance * 100:g}%"
            demand = f"finite, and within {tolerance} of nanprobe's float32 reference, whose "
            demand += "results for these operands are " + (
                "in PACKED" if is_inline else "saved too"
            )
        else:
            demand = "finite, and not all zeros. nanprobe has no reference to hold it against"
        yield (
            f"The output must be {demand}. Run this file with pytest, or with python: then it "
            "exits with 1 if the fault reproduces, 0 if not, and 125 if the kernel cannot run."
        )

    def _judging(self, expected: dict[str, Expected]) -> Iterator[str]:
        yield f"for name in {self._outputs!r}:"
        yield '    rows, outputs[name] = stored["judged_rows"], outputs[name].cpu()'
        yield f"    if bad := rows[{self._call.is_bad.__name__}(outputs[name][rows])].tolist():"
        yield '        problems.append(f"{name} has bad rows, {len(bad)} in all: {bad[:16]}")'
        if "output" in self._outputs and "output" not in expected:
            yield 'if len(rows) and not outputs["output"][rows].float().any():'
            yield '    problems.append("output is all zeros")'
        for name, each in expected.items():
            values = f'outputs["{name}"][stored["{name}.rows"]].float()'
            is_padded = each.values.shape[1:].numel() > 1 and name == "output"
            yield f"values = {values}{f'[..., :{each.width}]' if is_padded else ''}"
            if self._call.is_unordered:
                yield "values = values.sum(1)  # a row's experts may come in any order"
            if each.tokens is not None:
                tokens = f'stored["{name}.tokens"], stored["{name}.expected"]'
                yield f"values = unmasked(values, {tokens})"
            whole, kept = self._expected[name].values.shape[2], each.values.shape[2]
            if kept < whole:
                yield f"values = projected(values.reshape(len(values), -1, {whole}), {kept})"
            yield f'problems = problems or disagreements(stored, "{name}", values)'


def _launching(call: Call) -> Iterator[str]:
    for name, view in call.views.items():
        shape, strides = ([*map(int, each)] for each in (view.shape, view.strides))
        where = f'operands["{view.buffer}"][{int(view.offset)}:]'
        yield f'operands["{name}"] = {where}.as_strided({shape}, {strides})'
    for buffer in dict.fromkeys(view.buffer for view in call.views.values()):
        yield f'del operands["{buffer}"]'
    if (builds := call.builds) and builds.upstream:
        choice = f"chosen_build(vllm={builds.vllm.__name__}, upstream={builds.upstream.__name__})"
        yield f'operands["build"] = {choice}'
    elif builds:
        yield f'operands["build"] = {builds.vllm.__name__}'
    if "tactics" in call.stored:
        yield f"outputs = launch_as_tuned({call.launch.__name__}, stored, operands | SCALARS)"
    else:
        yield f"outputs = {call.launch.__name__}(**operands, **SCALARS)"


def _inline(call: Call, checks: dict[str, Tensor], speller: Speller) -> str:
    spelt = {}
    for name, tensor in (call.stored | checks).items():
        if name in call.layouts:
            flat = tensor.flatten().view(call.layouts[name].dtype)
            spelt[name] = speller.operand(flat, len(call.stored.get(f"{name}.ids", [0])))
        else:
            spelt[name] = speller.literal(tensor)
    return "    return {\n" + "".join(f'        "{n}": {x},\n' for n, x in spelt.items()) + "    }"


def _mentions(text: str, function: _Function) -> bool:
    return bool(re.search(rf"\b{function.__name__}\b", text))


def _with_helpers(functions: Iterable[Any]) -> list[_Function]:
    """List these functions, those of their own modules that they call, and so on."""
    found = list(dict.fromkeys(functions))
    for function in found:
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        own = (e for e in named if inspect.isfunction(e) and e.__module__ == function.__module__)
        found += [each for each in own if each not in found]
    return found


def _source(function: _Function) -> str:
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
