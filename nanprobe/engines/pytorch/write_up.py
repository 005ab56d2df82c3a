"""Turns a verdict into what the tracer writes: a site, the samples that it hit, and a snapshot."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nanprobe.engines.pytorch import operation, saving, values
from nanprobe.engines.pytorch.scene import Scene, Trail, Verdict
from nanprobe.incident import Cause, Role
from nanprobe.operations.aten import CHANGED_WEIGHTS
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Examined


def write_up(
    scene: Scene, trail: Trail, verdict: Verdict, sites: Sequence[Site], room: int
) -> Examined:
    own, finding, made = sites[verdict.call.watched.index], verdict.finding, verdict.made
    site = sites[verdict.watched.index] if verdict.watched else own
    if finding and finding.weights_are_upstream:
        site = replace(site, kind=CHANGED_WEIGHTS.name)
    if made:
        finding = operation.explain(made, made := operation.narrowed(made))
    # A module with a known formula replays better than an operation that is not in the table.
    if made and (operation.can_be_replayed(made) or not (site is own and own.scalars["function"])):
        snapshot, status = operation.save(made, site.scalars, room)
    else:
        operands = _operands(scene, trail, verdict)
        output = operands["output"][1] if "output" in operands else trail.bad
        bad = trail.bad if values.is_finite(output) else output
        snapshot, status = saving.save(own.operation.name, operands, own.scalars, bad, room)
    clean = scene.finished[: scene.finished.index(trail.first)] if scene.finished else []
    rows, count = np.array(saving.bad_rows(trail.bad)), len(torch.atleast_1d(trail.bad))
    return Examined(
        site,
        scene.step.batch.requests_of(site.space, rows, count),
        clean[-1].watched.name if clean else scene.last_clean,
        snapshot,
        status,
        finding,
        verdict.notes,
        names_operation=made is not None,
    )


def _operands(scene: Scene, trail: Trail, verdict: Verdict) -> saving.Operands:
    """Name what a snapshot of the module's whole call holds."""
    call, first = verdict.call, trail.first
    outputs = [each.value for each in call.outputs(scene.states.seen)]
    wanted: dict[str, tuple[Role, Tensor | None]] = {
        "output": (Role.OUTPUT, next(iter(outputs), None)),
        "input": (Role.INPUT, call.input),
        "output.1": (Role.OUTPUT, next(filter(values.is_bad, outputs[1:]), None)),
    }
    if verdict.given and verdict.finding and verdict.finding.cause is Cause.CACHE:
        wanted["state"] = Role.CACHE, verdict.given.value
    elif (found := call.bad_argument()) and found.value is not call.input:
        wanted["input.1"] = Role.INPUT, found.value
    if first is not call:  # after it, Inf turns to NaN and no magnitude is left to go by
        earliest = first.bad_argument()
        wanted[f"{first.watched.name}:input"] = Role.INNER, earliest.value if earliest else None
    for name, parameter in call.watched.module.named_parameters(recurse=False):
        wanted[name] = Role.WEIGHT, values.dense(parameter)
    for each in verdict.weights:
        wanted[each.name.removeprefix(f"{call.watched.path}.")] = Role.WEIGHT, each.tensor
    return {name: (role, each) for name, (role, each) in wanted.items() if each is not None}
