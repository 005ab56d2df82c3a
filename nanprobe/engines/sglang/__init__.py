"""The SGLang plugin. SGLang calls `register` in each of its processes."""

import os
from importlib.util import find_spec


def register() -> None:
    """Install the hooks if NANPROBE is set."""
    if not os.environ.get("NANPROBE"):  # then even the settings are not worth importing
        return
    from nanprobe import settings

    if settings.is_on():
        from nanprobe.engines.sglang.processes import install

        install()


def register_in_a_fork() -> None:
    """`nanprobe.pth` calls this as Python starts, since ktransformers' SGLang loads no plugins."""
    spec = find_spec("sglang")
    folders = spec.submodule_search_locations if spec else None
    if folders and not os.path.isdir(f"{folders[0]}/srt/plugins"):  # noqa: PTH112 - a lighter import
        from wrapt import register_post_import_hook

        register_post_import_hook(lambda _: register(), "sglang")
