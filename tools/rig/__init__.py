"""Runs vLLM's GPU code path on a CPU, with faults planted in its kernels. See docs/rig.md.

Importing this package does not import vLLM: every engine lives in a child process.
"""

from rig.checkpoints import checkpoint
from rig.engine import Engine, Reply
from rig.faults import LEAVES, Fault
from rig.options import MODES
from rig.process import RigError
from rig.server import Server

__all__ = ["LEAVES", "MODES", "Engine", "Fault", "Reply", "RigError", "Server", "checkpoint"]
