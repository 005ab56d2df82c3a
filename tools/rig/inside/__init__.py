"""The part of the rig that runs in vLLM's own processes. Importing from here imports vLLM."""
