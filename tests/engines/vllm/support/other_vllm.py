"""Importing this makes vLLM into a release that has renamed one of the seams."""

from types import FunctionType

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

OLD, NEW = "_maybe_dispatch", "_send_to_the_experts"

setattr(MoERunner, NEW, vars(MoERunner)[OLD])
delattr(MoERunner, OLD)
for method in vars(MoERunner).values():
    if isinstance(method, FunctionType):
        names = tuple(NEW if name == OLD else name for name in method.__code__.co_names)
        method.__code__ = method.__code__.replace(co_names=names)


class Extension:
    """What `worker_extension_cls` names, to have a worker import this module."""
