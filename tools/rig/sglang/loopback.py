"""Keeps SGLang off the network. Its port checks and its rendezvous would bind every address."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import torch.distributed

from rig.environment import FOLDER
from rig.http_engine import HOST

_EVERYWHERE = ("", "0.0.0.0", "::")


def install() -> None:
    bind, join = socket.socket.bind, torch.distributed.init_process_group

    def bind_to_loopback(self: socket.socket, address: Any) -> None:
        if isinstance(address, tuple) and address[0] in _EVERYWHERE:
            address = "::1" if self.family == socket.AF_INET6 else HOST, address[1]
        bind(self, address)

    def join_by_file(*_: Any, **options: Any) -> None:
        meeting = (Path(os.environ[FOLDER]) / "rendezvous").as_uri()
        join("gloo", meeting, options["timeout"], options["world_size"], options["rank"])

    socket.socket.bind = bind_to_loopback
    torch.distributed.init_process_group = join_by_file
    sys.addaudithook(_refuse_other_hosts)


def _refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    """This sees Python's sockets only. ZeroMQ uses files here, and gloo is told its interface."""
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] not in (HOST, "::1", "localhost"):
            raise PermissionError(f"the rig does not allow {event} with {address}")
