"""`nanprobe.attach`, which traces any torch model through forward hooks."""

from nanprobe.engines.profile import Profile

PROFILE = Profile(title="PyTorch", packages=("torch", "triton"))
