"""Importing this takes away a private method of vLLM's scheduler, if that is in this process."""

from vllm.v1.core.sched.scheduler import Scheduler

del Scheduler._preempt_request


class Extension:
    """What `worker_extension_cls` names, to have a worker import this module."""
