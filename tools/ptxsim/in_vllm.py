"""Runs nanprobe's compiled kernels inside an engine on the rig.

    NANPROBE_KERNELS=triton vllm serve ... --worker-extension-cls ptxsim.in_vllm.Extension

vLLM imports this in each worker before it makes the worker. The engine's own kernels stay in
Triton's interpreter.
"""

import logging

from ptxsim.probe import simulate
from rig import environment

_log = logging.getLogger("ptxsim")
_log.setLevel(logging.INFO)
_log.addHandler(logging.StreamHandler())
_major, _minor = environment.gpu().capability
_for_good = simulate(10 * _major + _minor)
_for_good.__enter__()


class Extension:
    pass
