"""Plain PyTorch stand-ins for the CUDA functions at the leaves of vLLM's call tree.

Each takes a `Call` and then, by name, the real function's parameters that it needs. Nothing in
this package imports vLLM; `rig.inside.kernels` puts the stand-ins in place.
"""
