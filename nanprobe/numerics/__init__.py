"""Bit patterns of the number formats that kernels use."""
