"""Earlier releases of vLLM. `make test-compat` runs these in an environment of each."""
