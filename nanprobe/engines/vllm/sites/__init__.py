"""One file for each place in vLLM at which probes are launched."""
