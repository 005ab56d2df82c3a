"""The worker seam: instruments the model once it is loaded, and follows its life."""

import logging
from typing import Any

from nanprobe.engines.vllm.patching import observe
from nanprobe.errors import log
from nanprobe.settings import Settings


def install(settings: Settings) -> None:
    """Patch each worker as it is built.

    This reaches any subclass, leaves `worker_cls` and `worker_extension_cls` to the user, and
    keeps the GPU worker's heavy imports out of the API server.
    """
    # Gives these lines vLLM's handlers, format and level.
    log.parent = logging.getLogger("vllm")

    def on_created(_: None, worker: Any, *__: Any, **___: Any) -> None:
        def on_loaded(*_: Any, **__: Any) -> None:
            from nanprobe.engines.vllm.startup import start

            if not hasattr(worker, "nanprobe_tracer"):
                worker.nanprobe_tracer = start(worker, settings)

        observe(worker, "load_model", after=on_loaded)

    try:
        from vllm.v1.worker.worker_base import WorkerBase

        observe(WorkerBase, "__init__", after=on_created)
    except (ImportError, AttributeError) as error:
        log.error("nanprobe: tracing is off: this vLLM has no worker to hook (%s).", error)
