"""Runs a script or nanprobe's command on FlashInfer's stand-ins, with the folder's faults.

python -m rig.sglang.offline replay INCIDENT
python -m rig.sglang.offline SCRIPT.py
"""

import os
import runpy
import sys
from pathlib import Path

from rig.environment import FOLDER
from rig.offline.anywhere import injector, pass_for_a_gpu
from rig.sglang import wrappers

if __name__ == "__main__":
    wrappers.install(injector(Path(os.environ[FOLDER])))
    pass_for_a_gpu()
    if sys.argv[1].endswith(".py"):
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    else:
        runpy.run_module("nanprobe", run_name="__main__")
