"""`python -m sglang.launch_server` on the rig.

Each process that SGLang spawns imports this main module again, and so gets the rig before SGLang.
"""

import runpy

from rig.sglang import device, kernels, loopback, steps, wrappers

loopback.install()
device.install()
_injector = steps.follow()
wrappers.install(_injector)
kernels.install(_injector)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
