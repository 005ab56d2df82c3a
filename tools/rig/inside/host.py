"""The child process of an `Engine`: holds the `LLM`, and runs the functions sent to it."""

import atexit
import gc
import multiprocessing
import pickle
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle  # type: ignore[import-untyped]


def main(connection: "Connection[Any, Any]") -> None:
    search_path, options = pickle.loads(connection.recv_bytes())
    # The functions to come may refer to any module that the launcher can import.
    sys.path += [entry for entry in search_path if entry not in sys.path]
    try:
        from vllm import LLM

        registry: Any = import_module("vllm.model_executor.models.registry")
        registry._run_in_subprocess = _run_in_fork
        llm = LLM(**options)
    except Exception as error:
        _report(connection, error)
        return
    try:
        connection.send_bytes(pickle.dumps((True, None)))
        _serve(connection, llm)
    finally:
        # Spares the interpreter seconds of collecting garbage on its way out.
        atexit.register(gc.freeze)
        llm.llm_engine.engine_core.shutdown()


def _run_in_fork(fn: Callable[[], Any]) -> Any:
    """To inspect a model's class for the first time, vLLM would start and fill a new Python."""
    ours, theirs = Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(fn()))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()


def _serve(connection: "Connection[Any, Any]", llm: Any) -> None:
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            fn, args = pickle.loads(request)
            connection.send_bytes(cloudpickle.dumps((True, fn(llm, *args))))
        except Exception as error:
            _report(connection, error)


def _report(connection: "Connection[Any, Any]", error: Exception) -> None:
    traceback.print_exception(error)
    connection.send_bytes(pickle.dumps((False, f"{type(error).__name__}: {error}")))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
