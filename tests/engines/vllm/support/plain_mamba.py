"""Importing this makes Mamba2's kernels, which have no stand-in, pass their input on."""

from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2


def _pass_on(self, projected_states, output):
    output.copy_(projected_states[:, : output.shape[1]])


MambaMixer2.conv_ssm_forward = _pass_on


class Extension:
    """What `worker_extension_cls` names, to have a worker import this module."""
