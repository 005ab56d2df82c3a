"""Reads the weights and scales of vLLM's layers, whatever their quantisation."""
