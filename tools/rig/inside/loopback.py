"""Keeps the rendezvous stores of data parallelism off the network.

A `TCPStore` server listens on every interface, whatever host it is given, unless it is handed
a socket that is already bound.
"""

import socket
from importlib import import_module
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import TCPStore


def install() -> None:
    utils: Any = import_module("vllm.distributed.utils")
    utils.TCPStore = _bound_store


def rendezvous(init_method: str, folder: Path) -> str:
    """Earlier releases meet over TCP even within one host. A file named for the port will do."""
    if not init_method.startswith("tcp://"):
        return init_method
    return (folder / f"rendezvous-{init_method.rpartition(':')[2]}").as_uri()


def _bound_store(host_name: str, port: int, **options: Any) -> TCPStore:
    if options.get("is_master") and "master_listen_fd" not in options:
        listener = socket.create_server((host_name, port))
        port = listener.getsockname()[1]
        options["master_listen_fd"] = listener.detach()
    return TCPStore(host_name, port, **options)
