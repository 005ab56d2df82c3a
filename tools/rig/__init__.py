"""Runs vLLM's GPU code path on a CPU, with planted faults. See docs/internals/rig.md.

Importing this package does not import vLLM: every engine lives in a child process.
"""

from rig.checkpoints import checkpoint
from rig.draft import MTP, add_draft, eagle3
from rig.engine import Engine, Reply
from rig.faults import LEAVES, Fault
from rig.lora import lora_adapter
from rig.options import MODES
from rig.process import RigError
from rig.qwen import as_qwen3
from rig.server import Server

__all__ = [
    "LEAVES",
    "MODES",
    "MTP",
    "Engine",
    "Fault",
    "Reply",
    "RigError",
    "Server",
    "add_draft",
    "as_qwen3",
    "checkpoint",
    "eagle3",
    "lora_adapter",
]
