"""The forward hooks: they open and close steps, scan what passes, and hand a hit to the judge.

Eager code is scanned on the host, so that a hit is examined while its tensors and its state are
still there. Code that torch.compile traces gets the probes of `probes.py` instead.
"""

import functools
import inspect
import math
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from nanprobe.device import gate
from nanprobe.engines.pytorch import values
from nanprobe.engines.pytorch.batch import describe_batch
from nanprobe.engines.pytorch.blame import Judge
from nanprobe.engines.pytorch.calls import Call
from nanprobe.engines.pytorch.installation import Installation, has_compiled_anything
from nanprobe.engines.pytorch.origins import Origins
from nanprobe.engines.pytorch.plan import Watched
from nanprobe.engines.pytorch.probes import Probes
from nanprobe.engines.pytorch.scene import Scene
from nanprobe.engines.pytorch.state import States
from nanprobe.engines.pytorch.victims import Victims
from nanprobe.engines.pytorch.weights import Weights
from nanprobe.engines.pytorch.write_up import write_up
from nanprobe.errors import log, log_failure
from nanprobe.settings import Settings
from nanprobe.tracer.step import Step
from nanprobe.tracer.tracer import Tracer

WAIT_SECONDS = 60.0
_dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # set while it may trace
_NO_HOOKS_RAN = (
    "they ran no hook, as in TorchScript, a CUDA graph, or code that was compiled before attach"
)


class Hooks:
    def __init__(
        self, plan: Sequence[Watched], probes: Probes, tracer: Tracer, settings: Settings
    ) -> None:
        self.has_seen_a_forward = False
        self._plan, self._probes, self._tracer = plan, probes, tracer
        self._is_deep = settings.level == "deep"
        self._room, self._weights = settings.arena_size, Weights(plan[0].module)
        self._judge, self._victims = Judge(plan, self._weights), Victims(self._weights)
        self._states = States(scans_all=settings.level == "light")
        self._process = os.getpid()
        self._has_warned_of_fork = self._has_had_probes = False
        # A step lasts as long as the outermost watched call, its entry.
        self._entry: Watched | None = None
        self._thread = self._depth = 0  # the depth counts calls of the entry inside itself
        self._step: Step | None = None  # None while nothing is to be scanned
        self._is_bad = self._is_examining = False
        self._running: list[tuple[Call, int]] = []  # each with the length of `_ran` before it
        self._ran: list[Watched] = []  # the scanned modules that have returned in this step
        self._riding: list[tuple[Watched, Any, Any, Any]] = []  # since the last scan
        # The last result that was finite. As the next call's input it needs no second scan.
        self._latest: Callable[[], Tensor | None] = _nothing
        self._following: tuple[Call, Origins] | None = None
        # Dynamo must not trace these, also where it has given up on the hook that calls them.
        self._open, self._close, self._enter, self._leave = (
            torch.compiler.disable(each)
            for each in (self._open_step, self._close_step, self._enter_call, self._leave_call)
        )
        self._uses_hooks = has_compiled_anything()
        self._installed = [self._install(each) for each in plan]

    def _install(self, watched: Watched) -> Installation:
        """Wrap a module's call. With a hook, torch would take twice as long to make it.

        But only hooks are seen by every release's torch.compile, so the model itself has them, and
        all modules do once anything is compiled.
        """
        module = watched.module
        if self._uses_hooks or not watched.index or module._compiled_call_impl:
            hooks = (self._before, self._after) if watched.is_scanned else (None, self._ride)
            return Installation(module, *(x and functools.partial(x, watched) for x in hooks))
        call: Callable[..., Any] = module._call_impl

        def scan(*args: Any, **kwargs: Any) -> Any:
            result = None
            # The usual case takes the shortest way, since Python runs here with cold caches.
            is_usual = not (is_dynamo_compiling() or _dynamo_callback())
            if is_usual := is_usual and self._step is not None and watched is not self._entry:
                self._enter_call(watched, args, kwargs)
            else:
                self._before(watched, module, args, kwargs)
            try:
                result = call(*args, **kwargs)
            finally:
                if is_usual:
                    self._leave_call(watched, args, kwargs, result)
                else:
                    self._after(watched, module, args, kwargs, result)
            return result

        def ride(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            self._ride(watched, module, args, kwargs, result)
            return result

        return Installation(module, call=scan if watched.is_scanned else ride)

    @property
    def is_in_forked_child(self) -> bool:
        return os.getpid() != self._process

    def remove(self) -> None:
        while self._installed:
            self._installed.pop().remove()
        self._forget_step()

    def _before(self, watched: Watched, _: nn.Module, args: Any, kwargs: Any) -> None:
        # Ctrl-C skips the closing hooks, so a step that is still open may be a dead one.
        may_begin = self._entry is None or watched is self._entry or not watched.index
        if may_begin and not self._is_examining and not _is_exporting():
            self._open(watched, args, kwargs, is_compiled=is_dynamo_compiling())
        if not is_dynamo_compiling() and self._step:
            self._enter(watched, args, kwargs)

    def _after(self, watched: Watched, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if self._is_examining or self._entry is None:
            return
        if is_dynamo_compiling():
            self._probes.observe(watched, args, kwargs, result)
        elif self._step:
            self._leave(watched, args, kwargs, result)
        if watched is self._entry:
            self._close(result)

    def _ride(self, watched: Watched, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        """Only keep a call's tensors. The scan of its layer's result vouches for them."""
        if not is_dynamo_compiling():
            if self._step and threading.get_ident() == self._thread:
                self._riding.append((watched, args, kwargs, result))
        elif self._entry is not None and not self._is_examining:
            self._probes.observe(watched, args, kwargs, result)

    def _change_to_hooks(self) -> None:
        self._uses_hooks = True
        for watched in self._plan[1:]:
            self._installed[watched.index].remove()
            self._installed[watched.index] = self._install(watched)

    def _open_step(self, entry: Watched, args: Any, kwargs: Any, *, is_compiled: bool) -> None:
        try:
            if self._entry and _is_running(self._entry.module, again=entry is self._entry):
                self._depth += entry is self._entry
                return
            if not self._may_open(entry):
                return
            self._forget_step()
            if not (self._uses_hooks or entry.index) and (is_compiled or has_compiled_anything()):
                self._change_to_hooks()
            # The first forward shows whether a part of the model is compiled.
            has_probes = is_compiled or self._has_had_probes or not self.has_seen_a_forward
            begin = self._tracer.begin if has_probes else self._tracer.begin_on_host
            begin(describe_batch(args, kwargs))
            self._entry, self._thread, self._step = entry, threading.get_ident(), self._tracer.step
            self.has_seen_a_forward = True
            if step := self._step:  # a cache may be made late, so at 1, 2, 4, 8 and so on
                is_due = step.number.bit_count() == 1 or self._victims.is_after_a_fault
                self._weights.begin_step(finds_new_owners=is_due)
        except Exception:
            log_failure("starting a forward")

    def _may_open(self, entry: Watched) -> bool:
        # Activation checkpointing runs layers again in the backward pass.
        is_backward = torch._C._current_graph_task_id() != -1
        if is_backward or torch.jit.is_tracing() or torch._guards.active_fake_mode():  # type: ignore[attr-defined,no-untyped-call]
            return False
        add_gap = self._tracer.coverage.add_gap
        if self.is_in_forked_child:  # where the tracer's threads are gone
            if not self._has_warned_of_fork:
                log.warning("nanprobe: not watching this forked process. Call attach in it.")
            self._has_warned_of_fork = True
            self._forget_step()
        elif torch._C._functorch.peek_interpreter_stack() is not None:
            add_gap("forwards under torch.func", "its tensors cannot be scanned")
        elif gate.is_capturing():
            add_gap("a CUDA graph", "attach does not follow its replays")
        elif self._entry and self._is_elsewhere() and self._thread in sys._current_frames():
            pass
        else:
            model = self._plan[0]
            if entry is not model and (method := _running_method(model.module)):
                reason = "only a call of a module itself, as in model(x), runs its hooks"
                add_gap(f"the code of {model.name}.{method}", reason)
            return True
        return False

    def _is_elsewhere(self) -> bool:
        if is_elsewhere := threading.get_ident() != self._thread:
            self._tracer.coverage.add_gap("some forwards", "they overlapped with another thread's")
        return is_elsewhere

    def _close_step(self, result: Any) -> None:
        if self._entry is None or threading.get_ident() != self._thread:
            return
        if self._depth:
            self._depth -= 1
            return
        entry, is_bad = self._entry, self._is_bad
        self._has_had_probes |= self._probes.has_run
        left = [result, *(state for state, _ in self._states.seen.values())]
        try:
            self._forget_step()
            while self._probes.elsewhere:
                reason = "it is compiled, and not on the device that the model was on when attached"
                self._tracer.coverage.add_gap(self._probes.elsewhere.pop(), reason)
            self._tracer.end()
            if is_bad:
                self._victims.end_bad_step(entry, left)
            else:
                self._victims.end_healthy_step()
            # An optimiser is about to change the weights that a compiled site's hit would need.
            if is_bad or self._has_had_probes:
                self._tracer.catch_up(WAIT_SECONDS, for_device=is_bad or torch.is_grad_enabled())
        except Exception:
            log_failure("ending a forward")

    def _forget_step(self) -> None:
        self._stop_scanning()
        self._entry, self._is_bad, self._latest = None, False, _nothing
        self._depth, self._ran = 0, []
        self._states.end_step()
        self._probes.end_step()

    def _stop_scanning(self) -> None:
        self._step, self._running, self._riding = None, [], []
        self._stop_following()

    def _stop_following(self) -> None:
        if following := self._following:
            self._following = None
            following[1].__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _enter_call(self, watched: Watched, args: Any, kwargs: Any) -> None:
        if self._step is None or (threading.get_ident() != self._thread and self._is_elsewhere()):
            return
        if following := self._following:
            following[1].is_paused = True
        try:
            state = self._states.copy([*args, *kwargs.values()])
            if watched.has_layers and not self._states.were_bad:
                state = []  # or it would keep a whole old KV cache alive beside the new one
            is_followed = self._is_deep or following is not None or watched in self._judge.suspects
            call = Call(watched, args, kwargs, state, is_followed)
            self._running.append((call, len(self._ran)))
            if not (args and args[0] is self._latest()) and (tensor := call.input) is not None:
                self._scan_input(call, tensor)
            if is_followed and self._step and not following:
                self._following = call, Origins().__enter__()  # type: ignore[no-untyped-call]
        except Exception:
            self._give_up()
        if following:
            following[1].is_paused = False

    def _scan_input(self, call: Call, tensor: Tensor) -> None:
        least, greatest = values.extremes(tensor)
        call.had_sound_input = -math.inf < least <= greatest < math.inf
        is_bad = not (call.had_sound_input if call.watched.is_weighted else greatest < math.inf)
        # A model may be meant to take NaN, as for a missing value. Then only its results count.
        if is_bad and not self._running[0][0].bad_argument() and call is not self._running[0][0]:
            self._examine([])

    def _leave_call(self, watched: Watched, args: Any, kwargs: Any, result: Any) -> None:
        if (step := self._step) is None or threading.get_ident() != self._thread:
            return
        if following := self._following:
            following[1].is_paused = True
        try:
            call, before = self._pop(watched) or (Call(watched, args, kwargs, [], False), 0)
            call.result, call.has_returned = result, True
            is_parent = len(self._ran) > before
            self._ran.append(watched)
            if watched.watched_inside > 1 and not (
                is_parent or self._riding or self._probes.has_run
            ):
                self._tracer.coverage.add_gap(f"the modules inside {watched.name}", _NO_HOOKS_RAN)
            if not self._scan_result(step, call, is_parent=is_parent):
                riders = [
                    Call(*rider[:3], call.state_before, call.is_followed, False, rider[3], True)
                    for rider in self._riding
                ]
                self._examine([*riders, call])
            elif step.ticket and step.scans and step.scans[-1][0] == watched.index:
                for each in (*self._riding, (watched, args, kwargs, result)):
                    if each[0].index in step.ticket.tokens:
                        self._probes.probe(*each)
            self._riding = []
            if following and following[0] is call:
                self._stop_following()
        except Exception:
            self._give_up()
        if following:
            following[1].is_paused = False

    def _pop(self, watched: Watched) -> tuple[Call, int] | None:
        """Take a call off the stack. If Dynamo ran only one of its two hooks, it is not there."""
        running = self._running
        for at in range(len(running) - 1, -1, -1):
            if running[at][0].watched is watched:
                found = running[at]
                del running[at:]
                return found
        return None

    def _scan_result(self, step: Step, call: Call, *, is_parent: bool) -> bool:
        """Note a result's peak, and return whether it is surely sound."""
        result, watched = call.result, call.watched
        tensor = values.dense(result) if type(result) is Tensor else None
        tensors = self._floats_of(call) if tensor is None or not tensor.numel() else [tensor]
        if not tensors:  # as after an exception. Then nothing vouches for the modules inside
            return not self._riding
        first = tensors[0]
        least, greatest = values.extremes(first)
        if not greatest < math.inf or any(map(values.is_bad, tensors[1:])):
            return False
        if least == -math.inf:
            is_masker = watched in self._judge.maskers
            return not call.may_have_overflowed_downwards(first, is_masker=is_masker)
        self._latest, peak = weakref.ref(first), (first.dtype, max(greatest, -least))
        # A parent most likely only hands on its last child's result, which is noted already.
        if not (is_parent and step.scans and step.scans[-1][1:] == peak):
            step.scans.append((watched.index, *peak))
        return True

    def _floats_of(self, call: Call) -> list[Tensor]:
        """List the floats in a result, and name the first part of it that cannot be scanned."""
        found = [
            (x, values.dense(x.value)) for x in values.walk(call.result, "", self._states.seen)
        ]
        for each, tensor in found:
            if tensor is None and values.may_hold_floats(each.value):
                reason = f"{values.kind_of(each.value)} cannot be scanned"
                self._tracer.coverage.add_gap(
                    f"the result{each.name} of {call.watched.name}", reason
                )
                break
        return [tensor for _, tensor in found if tensor is not None and tensor.numel()]

    def _examine(self, finished: list[Call]) -> None:
        if (step := self._step) is None or (entry := self._entry) is None:
            return
        clean = self._ran[:-1] if finished else self._ran
        scene = Scene(
            step,
            finished,
            [call for call, _ in self._running],
            self._states,
            self._following[1] if self._following else None,
            {each.path for each in (*self._ran, *(call.watched for call in finished))},
            clean[-1].name if clean else None,
        )
        self._is_examining, self._step = True, None
        try:
            # A compiled part of the model may have had it first.
            is_known = self._probes.has_run and self._tracer.has_hit()
            found = None if is_known else self._judge.examine(scene)
        finally:
            self._is_examining, self._step = False, step
        if found and not self._victims.is_victim(found[1], entry):
            step.fault = write_up(scene, *found, self._tracer.sites, self._room)
            step.scans.append((step.fault.site.index, torch.float32, math.nan))
        if found or is_known:
            self._is_bad = True
            self._stop_scanning()  # all that follows in this step is a victim

    def _give_up(self) -> None:
        log_failure("a forward hook")
        self._tracer.coverage.add_gap("the rest of some forwards", "a hook failed; see the log")
        self._stop_scanning()


def _nothing() -> None:
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Ask outside Dynamo, since under it some releases of torch always say yes."""
    return torch.compiler.is_exporting()


def _frames_of(module: nn.Module) -> list[CodeType]:
    """List the methods of a module that this thread is in, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    return [frame.f_code for frame in methods if frame.f_locals.get("self") is module]


def _is_running(module: nn.Module, *, again: bool) -> bool:
    return _frames_of(module).count(nn.Module._call_impl.__code__) > again


def _running_method(model: nn.Module) -> str | None:
    """Name the method that called a part. One from another file, as `generate` is, is no model."""
    file = getattr(
        getattr(inspect.unwrap(type(model).forward), "__code__", None), "co_filename", ""
    )
    return next((code.co_name for code in _frames_of(model) if code.co_filename == file), None)
