"""An engine that answers HTTP, on a free loopback port."""

import http.client
import json
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

from rig.process import EngineProcess, Process

HOST = "127.0.0.1"
_POLL_SECONDS = 0.25


class HttpEngine(EngineProcess):
    """A subclass sets these before it starts."""

    port: int
    _command: list[str]
    _ready_path = "/health"
    _progress: Callable[[float], object] | None = None

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Any]:
        """Returns the HTTP status and the reply, parsed if it is JSON or a stream of JSON."""
        # Unlike urllib, http.client never consults the proxy variables.
        connection = http.client.HTTPConnection(HOST, self.port, timeout=self._timeout)
        try:
            payload = None if body is None else json.dumps(body)
            connection.request(
                method, path, payload, {"Content-Type": "application/json", **(headers or {})}
            )
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        kind = response.getheader("Content-Type", "")
        if "event-stream" in kind:
            events = (line.removeprefix("data: ") for line in text.splitlines())
            return response.status, [json.loads(x) for x in events if x.startswith("{")]
        return response.status, json.loads(text) if "json" in kind and text else text

    def _start(self) -> None:
        started = time.monotonic()
        self._spawn(self._command)
        while not self._is_ready():
            waited = time.monotonic() - started
            if self._has_exited():
                raise self._failure("the server exited while starting")
            if waited > self._timeout:
                raise self._failure(f"the server was not ready in {self._timeout} s")
            if self._progress is not None:
                self._progress(waited)
            time.sleep(_POLL_SECONDS)

    def _is_ready(self) -> bool:
        # An engine may listen long before it answers, so the timeout has to be short.
        connection = http.client.HTTPConnection(HOST, self.port, timeout=1)
        try:
            connection.request("GET", self._ready_path)
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError:
            return False
        finally:
            connection.close()

    def _ask_to_stop(self, process: Process) -> None:
        process.terminate()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
