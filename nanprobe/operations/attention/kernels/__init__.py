"""Calls the real attention kernels on a snapshot's operands.

Each kernel has two functions. The one whose name ends in `_call` turns a snapshot into plain
data. The other launches the kernel on that data, and `replay --script` copies its source.
"""
