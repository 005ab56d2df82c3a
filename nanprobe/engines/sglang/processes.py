"""Hooks each of SGLang's processes: the front end, and the scheduler of each rank.

SGLang only logs what a plugin raises. So a wrong setting cannot stop its start-up, and instead
makes each rank say so, and report itself as blind.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from nanprobe import settings as settings_module
from nanprobe.errors import SettingsError, log
from nanprobe.settings import Settings

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

# SGLang renders /metrics in a helper process, which runs a fixed script and loads no plugins.
_IN_THE_HELPER = "multiprocess.MultiProcessCollector(registry)\n"
_OUR_LINE = f"__import__({__name__!r}, fromlist=['_']).add_metrics(registry)\n"


@functools.cache  # Python may run a start-up file twice
def install() -> None:
    settings, problem = _load_settings()
    if problem:
        log.error("nanprobe: tracing is off, and nothing is watched: %s", problem)
    if not settings.server_id:  # the first process names the server, and its children inherit that
        settings = replace(settings, server_id=secrets.token_hex(4))
        os.environ["NANPROBE_SERVER_ID"] = settings.server_id

    def follow_rank(module: Any) -> None:
        from nanprobe.engines.sglang.rank import Rank

        Rank(settings, problem).follow(module.Scheduler)

    _when_imported("managers.scheduler", "tracing", follow_rank)
    _when_imported("managers.tokenizer_manager", "the front end", _front_end(settings))
    _when_imported("observability.prometheus_exposition", "the metrics", _extend_helper)


def add_metrics(registry: CollectorRegistry) -> None:
    from nanprobe.engines.common.front_end import Heartbeats, OwnWorkers

    settings = _load_settings()[0]
    registry.register(Heartbeats(OwnWorkers(settings.dir, settings.server_id)))


def _load_settings() -> tuple[Settings, str]:
    """With a wrong setting, still find the folder in which to say that the worker is blind."""
    try:
        return settings_module.load(), ""
    except SettingsError as error:
        kept: dict[str, str] = {}
        for name in ("NANPROBE", "NANPROBE_DIR", "NANPROBE_SERVER_ID"):
            with contextlib.suppress(SettingsError, KeyError):
                settings_module.load({name: os.environ[name]})
                kept[name] = os.environ[name]
        return settings_module.load(kept), str(error)


def _when_imported(module: str, what: str, hook: Callable[[Any], None]) -> None:
    def guarded(imported: Any) -> None:
        try:
            hook(imported)
        except Exception as error:
            log.error("nanprobe: %s is off: this SGLang lacks a seam (%r).", what, error)

    register_post_import_hook(guarded, f"sglang.srt.{module}")


def _front_end(settings: Settings) -> Callable[[Any], None]:
    def hook(module: Any) -> None:
        from nanprobe.engines.common import front_end
        from nanprobe.engines.common.patching import observe

        front_end.add_metrics(workers := front_end.OwnWorkers(settings.dir, settings.server_id))

        def stopping(*_: Any, **__: Any) -> None:
            workers.await_incidents(module)
            workers.mark_stopped()

        # That kills the ranks outright, and may kill this process too.
        observe(module, "kill_process_tree", before=stopping)

    return hook


def _extend_helper(module: Any) -> None:
    before, line, after = module._HELPER_SOURCE.partition(_IN_THE_HELPER)
    if not line:
        raise LookupError("the script that renders them has changed")
    module._HELPER_SOURCE = before + line + _OUR_LINE + after
