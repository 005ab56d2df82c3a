"""Builds a stub of the CUDA driver, so that the wheel's C extensions load without one.

Loading them registers vLLM's operators under their real schemas. None of their code runs.
"""

import os
import subprocess
import zlib
from pathlib import Path

_SONAME = "libcuda.so.1"
_IMPORTED_SYMBOLS = (
    "cuDriverGetVersion",
    "cuGetProcAddress_v2",
    "cuPointerGetAttribute",
    "cuTensorMapEncodeTiled",
)
_CUDA_ERROR_NO_DEVICE = 100


def build_stub(cache: Path) -> Path:
    """Returns the stub in `cache`, compiling it if it is not there."""
    cache /= f"driver-{zlib.crc32(repr(_IMPORTED_SYMBOLS).encode()):08x}"  # never a stale stub
    library = cache / _SONAME
    if library.exists():
        return library
    cache.mkdir(parents=True, exist_ok=True)
    source = "".join(
        f"int {symbol}(void) {{ return {_CUDA_ERROR_NO_DEVICE}; }}\n"
        for symbol in _IMPORTED_SYMBOLS
    )
    # Renamed into place, since two launchers may get here at once.
    draft = cache / f"{_SONAME}.{os.getpid()}"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{_SONAME}", "-x", "c", "-", "-o", str(draft)]
    subprocess.run(command, input=source, text=True, check=True)
    draft.replace(library)
    return library
