"""Decides whom to blame when a scan finds NaN or Inf, while the call's tensors are still alive.

It goes outwards from the first call that showed a bad value, to the first one that was given none.
That module made it: from a bad weight, from a bad cache, or in one of its own operations.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from nanprobe.engines.pytorch import operation, values
from nanprobe.engines.pytorch.calls import Call
from nanprobe.engines.pytorch.given import given_bad
from nanprobe.engines.pytorch.origins import Given, Made, Origin
from nanprobe.engines.pytorch.plan import Watched, ancestors
from nanprobe.engines.pytorch.rerun import CannotRerunError, rerun
from nanprobe.engines.pytorch.scene import Scene, Trail, Verdict
from nanprobe.engines.pytorch.state import rolled_back
from nanprobe.engines.pytorch.weights import Weight, Weights
from nanprobe.incident import Cause
from nanprobe.operations.common.diagnosis import Finding
from nanprobe.text import counted, listed

_NAMED = 4
_NEAR = 8  # a magnitude within this factor of the dtype's limit may have overflowed
_NEXT_TIME = "Its operations are followed from now on, so a second failure will name one."
_TRAINING = (
    "nanprobe watches neither backward passes nor optimisers. To find the first bad gradient, run "
    "the training step under torch.autograd.detect_anomaly()."
)


class Judge:
    def __init__(self, plan: Sequence[Watched], weights: Weights) -> None:
        self.suspects: set[Watched] = set()  # their operations are followed
        self.maskers: set[Watched] = set()  # -Inf in their result was found to be on purpose
        self._weights = weights
        self._by_path = {each.path: each for each in plan}
        self._by_id = {id(each.module): each for each in plan}

    def examine(self, scene: Scene) -> tuple[Trail, Verdict] | None:
        """Find the fault. Give None if there is none, since all that looked bad is a mask."""
        suspects = set(self.suspects)
        while trail := self._trail(scene):
            verdict = self._decide(scene, trail)
            if not _is_mask(trail, verdict):
                return trail, verdict
            self.maskers.add(trail.first.watched)
        self.suspects = suspects
        return None

    def _trail(self, scene: Scene) -> Trail | None:
        running = scene.running[::-1]
        if not scene.finished and (bad := running[0].input) is not None:
            return Trail(bad, running)
        for at, call in enumerate(scene.finished):
            if (bad := self._bad_result(scene, call)) is not None:
                around = [x for x in scene.finished[at:] if x.watched.encloses(call.watched)]
                return Trail(bad, [call, *around, *running])
        return None

    def _bad_result(self, scene: Scene, call: Call) -> Tensor | None:
        outputs: list[Tensor] = [each.value for each in call.outputs(scene.states.seen)]
        first = outputs[:1] if call.watched not in self.maskers else []
        found = filter(values.is_bad, outputs), filter(call.may_have_overflowed_downwards, first)
        return next(itertools.chain(*found), None)

    def _decide(self, scene: Scene, trail: Trail) -> Verdict:
        given = given_bad(scene, trail)
        with rolled_back(trail.state_before):
            makers = [*itertools.dropwhile(Call.bad_argument, trail.calls)]
        if not makers:
            return next(iter(given.values()), Verdict(trail.first))
        maker = makers[0]
        weights = self._weights.bad_inside(maker.watched.path, scene.ran)
        weights = [x for x in weights if maker.watched.is_weighted or values.is_bad(x.tensor)]
        if parameters := [each for each in weights if each.noun == "parameter"]:
            return self._blame_weights(scene, maker, parameters)

        # A buffer or a cache may hold a bad value that is never read, so the operations decide.
        why = "the value came from a kernel outside ATen"
        for at, call in enumerate(makers):
            try:
                origin = self._origin(scene, trail, makers[at:])
            except CannotRerunError as error:
                why = f"the call could not be run again: {error}"
                break
            if isinstance(origin, Made):
                inner = filter(None, map(self._by_id.get, origin.place.modules))
                return Verdict(call, watched=next(inner, None), made=origin)
            if isinstance(origin, Given):  # if nothing below, an outer call's code made it
                if read := self._weights.in_memory(origin.memory):
                    return self._blame_weights(scene, maker, read)
                if origin.memory in given:
                    return given[origin.memory]
            elif call.watched.is_scanned:
                why = "the same operations gave finite values when they were run again"
                weights, given = [], {}
                break
        if weights:
            return self._blame_weights(scene, maker, weights)
        note = f"No single operation can be named, because {why}."
        notes = [note if maker.is_followed else f"{note} {_NEXT_TIME}"]
        whole_call = Verdict(maker if maker.has_returned else trail.first, notes=notes)
        return next(iter(given.values()), whole_call)

    def _origin(self, scene: Scene, trail: Trail, calls: list[Call]) -> Origin | None:
        """Look into the operations of the first of these calls. The others lie around it."""
        call = calls[0]
        if call.is_followed and scene.origins:
            return scene.origins.origin_of(trail.bad)
        self.suspects.add(next(each.watched for each in calls if each.watched.is_scanned))
        inner = [(each.watched.module, each.result) for each in scene.finished if each is not call]
        with rolled_back(call.state_before or trail.state_before):
            spoilt = scene.states.memory(is_finite=True)
            return rerun(call.watched.module, call.args, call.kwargs, spoilt, inner)

    def _blame_weights(self, scene: Scene, call: Call, weights: list[Weight]) -> Verdict:
        lines = [f"The {x.noun} {x.name} has {values.count_bad(x.tensor)}." for x in weights]
        names, path = [each.name for each in weights], weights[0].owner
        owner = next(filter(None, map(self._by_path.get, (path, *ancestors(path)))))
        changed = self._weights.gone_bad("parameter") if scene.step.number > 1 else []
        if {each.name for each in changed}.isdisjoint(names):
            finding = Finding(Cause.BAD_WEIGHT, lines[:_NAMED], weights=names)
            return Verdict(call, finding, owner, weights=weights)
        names = [each.name for each in changed]
        total = counted(sum(x.noun == "parameter" for x in self._weights.all()), "parameter")
        line = (
            f"{len(changed):,} of the model's {total} went bad between two forwards: "
            f"{listed(names, _NAMED)}. Each was finite when tracing began."
        )
        lines = [line, lines[0], _TRAINING]
        finding = Finding(Cause.BAD_WEIGHT, lines, weights=names, weights_are_upstream=True)
        is_alone = {each.owner for each in changed} == {path}
        return Verdict(call, finding, owner if is_alone else self._by_path[""], weights=weights)


def _is_mask(trail: Trail, verdict: Verdict) -> bool:
    """Whether a result with nothing worse than -Inf is meant to have it."""
    call, bad = trail.first, trail.bad
    if not call.has_returned or values.is_bad(bad) or verdict.finding:
        return False
    if made := verdict.made:
        cause = None if made.is_mask else operation.explain(made, operation.narrowed(made)).cause
        return cause is not Cause.OVERFLOW
    peak = max(values.finite_peak(each) for each in (bad, call.input) if each is not None)
    return not call.watched.is_weighted and peak * _NEAR < torch.finfo(bad.dtype).max
