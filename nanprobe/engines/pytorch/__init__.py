"""`nanprobe.attach`, which traces any torch model through forward hooks."""

from nanprobe.engines.profile import Profile, Words

PROFILE = Profile(
    title="PyTorch",
    packages=("torch", "triton"),
    words=Words(
        step="forward",
        request="sample",
        length="sequence length",
        query_length="new tokens",
        backend="class",
        worker="run",
        phase="kind of forward",
        prefill="whole-input forward",
        decode="next-token forward",
        is_server=False,
    ),
)
