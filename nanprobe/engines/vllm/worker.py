"""The worker seam: instruments the model once it is loaded, and follows its life."""

from __future__ import annotations

import logging
import os
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm import other_backends
from nanprobe.errors import log, log_failure
from nanprobe.settings import Settings

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def install(settings: Settings) -> None:
    """Patch each worker as it is built.

    This reaches any subclass, leaves `worker_cls` and `worker_extension_cls` to the user, and
    keeps the GPU worker's heavy imports out of the API server.
    """
    # Gives these lines vLLM's handlers, format and level.
    log.parent = logging.getLogger("vllm")
    if not settings.server_id:  # the first process names the server, and its children inherit that
        settings = replace(settings, server_id=secrets.token_hex(4))
        os.environ["NANPROBE_SERVER_ID"] = settings.server_id

    def on_created(_: None, worker: Worker, *__: Any, **___: Any) -> None:
        observe(
            worker,
            "load_model",
            before=lambda *_, **__: other_backends.start(worker.vllm_config),
            after=lambda *_, **__: _start(worker, settings),
        )

    try:
        from vllm.v1.worker.worker_base import WorkerBase

        observe(WorkerBase, "__init__", after=on_created)
    except (ImportError, AttributeError) as error:
        log.error("nanprobe: tracing is off: this vLLM has no worker to hook (%s).", error)
    if settings.contain != "off":
        from nanprobe.engines.vllm import contain

        contain.install(settings.contain)
    try:
        _serve_front_end(settings)
    except Exception:
        log_failure("adding the metrics, or the wait at shutdown,")


def _serve_front_end(settings: Settings) -> None:
    """Add the metrics and the wait at shutdown. Neither does anything in a worker."""
    from nanprobe.engines.common import front_end
    from nanprobe.engines.common.front_end import OwnWorkers

    front_end.add_metrics(workers := OwnWorkers(settings.dir, settings.server_id))

    from vllm.v1.engine.utils import CoreEngineProcManager

    observe(
        CoreEngineProcManager,
        "shutdown",
        before=workers.await_incidents,
        after=workers.mark_stopped,
    )


def _start(worker: Worker, settings: Settings) -> None:
    from nanprobe.engines.vllm.startup import follow_blind, start

    vars(worker)["nanprobe_other_backends"] = other_backends.finish(worker.vllm_config)
    if not hasattr(worker, "nanprobe_tracer"):
        vars(worker)["nanprobe_tracer"] = tracer = start(worker, settings)
        if tracer is None:
            follow_blind(worker, settings)
