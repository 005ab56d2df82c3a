"""Tells a leaf which decoder layer called it.

vLLM's attention and MoE operators each begin by looking their layer up by name. Watching those
look-ups leaves the layers' own methods untouched, for the code under test to wrap.
"""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from vllm.distributed import get_dp_group
from vllm.forward_context import get_forward_context

from rig.leaves.injection import Site

_thread = threading.local()


def current_site() -> Site:
    return getattr(_thread, "site", Site())


def watch_lookup(module: Any, function_name: str, pools_rows: bool = False) -> None:
    """`pools_rows` says that the layer sees the tokens of every data-parallel replica."""
    lookup: Callable[[str], Any] = getattr(module, function_name)

    @functools.wraps(lookup)
    def watched(layer_name: str) -> Any:
        found = lookup(layer_name)
        # An MoE may ask for the next layer in order, and not for one by name.
        enter(getattr(found, "layer_name", layer_name), pools_rows)
        return found

    setattr(module, function_name, watched)


def enter(layer_name: str, pools_rows: bool = False) -> None:
    index = re.search(r"(?:^|\.)(\d+)\.", layer_name)
    _thread.site = Site(int(index[1]) if index else None, _own_rows() if pools_rows else None)


def _own_rows() -> slice | None:
    metadata = get_forward_context().dp_metadata
    if metadata is None:
        return None
    counts = metadata.num_tokens_across_dp_cpu.tolist()
    replica = get_dp_group().rank_in_group
    return slice(sum(counts[:replica]), sum(counts[: replica + 1]))
