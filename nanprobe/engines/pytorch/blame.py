"""Decides whom to blame when a scan finds NaN or Inf, while the call's tensors are still alive.

It goes outwards from the first call that showed a bad value, to the first one that was given none.
That module made it: from a bad weight, from a bad cache, or in one of its own operations.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nanprobe.engines.pytorch import operation, values
from nanprobe.engines.pytorch.calls import NEAR, Call
from nanprobe.engines.pytorch.given import given_bad
from nanprobe.engines.pytorch.origins import Given, Made, Origin
from nanprobe.engines.pytorch.plan import Watched, ancestors
from nanprobe.engines.pytorch.rerun import CannotRerunError, rerun
from nanprobe.engines.pytorch.scene import Scene, Trail, Verdict
from nanprobe.engines.pytorch.weights import Weight, Weights, count_distinct
from nanprobe.incident import Cause
from nanprobe.operations.common.diagnosis import Finding
from nanprobe.text import counted, listed, magnitude

_NAMED = 4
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
        suspects, maskers = set(self.suspects), len(self.maskers)
        for trail in self._trails(scene):
            before = next((each.state_before for each in trail.calls if each.state_before), [])
            for call in trail.calls:
                call.rewind(call.state_before or before)
            verdict = self._decide(scene, trail)
            if not _is_mask(trail, verdict):
                return trail, verdict
            self.maskers.add(trail.first.watched)
        if len(self.maskers) > maskers:  # one that is doubted a second time stays followed
            self.suspects = suspects
        return None

    def _trails(self, scene: Scene) -> Iterator[Trail]:
        running = scene.running[::-1]
        if not scene.finished and (bad := running[0].input) is not None:
            yield Trail(bad, running)
        for at, call in enumerate(scene.finished):
            if (bad := self._bad_result(scene, call)) is not None:
                around = [x for x in scene.finished[at:] if x.watched.encloses(call.watched)]
                yield Trail(bad, [call, *around, *running])

    def _bad_result(self, scene: Scene, call: Call) -> Tensor | None:
        outputs: list[Tensor] = [each.value for each in call.outputs(scene.states.seen)]
        is_masker = call.watched in self.maskers
        low = (x for x in outputs[:1] if call.may_have_overflowed_downwards(x, is_masker=is_masker))
        return next(itertools.chain(filter(values.is_bad, outputs), low), None)

    def _decide(self, scene: Scene, trail: Trail) -> Verdict:
        given = given_bad(scene, trail)
        makers = [*itertools.dropwhile(Call.bad_argument, trail.calls)]
        if not makers:
            return next(iter(given.values()), Verdict(trail.first))
        maker = makers[0]
        weights = self._weights.bad_inside(maker.watched.path, scene.ran)
        weights = [x for x in weights if maker.watched.is_weighted or values.is_bad(x.tensor)]
        if parameters := [each for each in weights if each.noun == "parameter"]:
            return self._blame_weights(scene, maker, parameters)

        # A buffer or a cache may hold a bad value that is never read, so the operations decide.
        why = "the value came from outside ATen, or from a tensor that no module is known to hold"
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
                read = self._weights.in_memory(origin.memory)
                if read and not call.is_followed and all(map(self._weights.is_spoilt_now, read)):
                    why = f"the call overwrote {read[0].name}"
                    break
                if read:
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
        if given or maker.has_returned:
            return next(iter(given.values()), Verdict(maker, notes=notes))
        return _between_modules(scene, trail, maker, notes)

    def _origin(self, scene: Scene, trail: Trail, calls: list[Call]) -> Origin | None:
        """Look into the operations of the first of these calls. The others lie around it."""
        call = calls[0]
        if call.is_followed and scene.origins:
            return scene.origins.origin_of(trail.bad)
        self.suspects.add(next(each.watched for each in calls if each.watched.is_scanned))
        inner = [(each.watched.module, each.result) for each in scene.finished if each is not call]
        return rerun(call, self._weights.earlier() | scene.states.earlier(), inner)

    def _blame_weights(self, scene: Scene, call: Call, weights: list[Weight]) -> Verdict:
        lines = [f"The {x.noun} {x.name} has {values.count_bad(x.tensor)}." for x in weights]
        names, path = [each.name for each in weights], weights[0].owner
        owner = next(filter(None, map(self._by_path.get, (path, *ancestors(path)))))
        if weights[0].noun == "buffer" and self._weights.has_changed(weights[0]):
            lines = [*lines[:_NAMED], "The module writes to it, and it was bad before this call."]
            return Verdict(call, Finding(Cause.CACHE, lines), owner, weights=weights)
        changed = self._weights.gone_bad("parameter") if scene.step.number > 1 else []
        if {each.name for each in changed}.isdisjoint(names):
            finding = Finding(Cause.BAD_WEIGHT, lines[:_NAMED], weights=names)
            return Verdict(call, finding, owner, weights=weights)
        names = [each.name for each in changed]
        total = count_distinct(x for x in self._weights.all() if x.noun == "parameter")
        line = (
            f"{count_distinct(changed):,} of the model's {counted(total, 'parameter')} went bad "
            f"between two forwards: {listed(names, _NAMED)}. None was bad when tracing began."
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
    return not (call.watched.is_weighted or call.nears_limit(bad))


def _between_modules(scene: Scene, trail: Trail, parent: Call, notes: list[str]) -> Verdict:
    """Go by magnitudes, where a module was given a bad value by code that cannot be run again."""
    bad, receiver = trail.bad, trail.first.watched.name
    limit = torch.finfo(bad.dtype).max
    peak = max(values.finite_peak(bad), *(each for *_, each in scene.step.scans[-2:]), 0)
    if math.isnan(values.extremes(bad)[0]) or peak * NEAR < limit:
        return Verdict(trail.first, notes=notes)
    lines = [
        f"Its own code, between {scene.last_clean or 'its start'} and {receiver}, made "
        f"{values.count_bad(bad)}, as a residual stream does when it overflows.",
        f"That is inferred from magnitudes, which had reached {magnitude(peak)}.",
    ]
    return Verdict(trail.first, Finding(Cause.OVERFLOW, lines), parent.watched, notes=notes)
