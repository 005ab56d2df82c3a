"""A worker extension. It makes the kernel after layer 2's decode overwrite that one's result."""

import functools

from vllm.model_executor.layers.attention.mla_attention import MLAAttention

_project = MLAAttention._v_up_proj


@functools.wraps(_project)
def _project_and_overwrite(layer, latent, out):
    _project(layer, latent, out=out)
    if ".layers.2." in layer.layer_name:
        latent.zero_()


MLAAttention._v_up_proj = _project_and_overwrite


class Extension:
    pass
