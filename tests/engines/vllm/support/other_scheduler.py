"""Releases of vLLM whose scheduler differs. Name one as the `worker_extension_cls`.

The change is made when the worker looks the name up, so the scheduler must be in that process.
"""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore


def __getattr__(name):
    if name == "NoPreemption":
        del Scheduler._preempt_request
    elif name == "OtherStart":  # which no longer calls the method that the plugin has wrapped
        wrapper = EngineCore._initialize_effective_attention_block_size
        EngineCore._initialize_effective_attention_block_size = wrapper.__wrapped__
    else:
        raise AttributeError(name)
    return globals().setdefault(name, type(name, (), {}))
