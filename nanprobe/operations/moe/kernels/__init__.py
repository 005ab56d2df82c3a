"""Calls to the real kernels of an MoE.

The weights and folded scales go to a kernel as they lay in memory. The installed vLLM's loading
code never sees them, so its conventions do not matter.
"""
