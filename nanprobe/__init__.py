"""A flight recorder for NaN and Inf in LLM serving."""

__version__ = "0.1.0"
