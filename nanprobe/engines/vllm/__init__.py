"""The vLLM plugin. vLLM calls `register` in each of its processes."""

import os


def register() -> None:
    """Install the hooks if NANPROBE is set. A wrong setting raises, which stops start-up."""
    if not os.environ.get("NANPROBE"):  # then even the settings are not worth importing
        return
    from nanprobe import settings

    if settings.is_on():
        from nanprobe.engines.vllm.worker import install

        install(settings.load())
