"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from nanprobe import settings


def register() -> None:
    """Does nothing unless NANPROBE is set. A wrong setting raises, which stops start-up."""
    if settings.is_on():
        from nanprobe.engines.vllm.worker import install

        install(settings.load())
