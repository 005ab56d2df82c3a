"""Reads a cubin: its resources, and the path that a healthy scan of a flat tensor takes.

That path is found as the shortest one from the entry, round the tightest loop of 16-byte loads,
to an exit.
"""

import re
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
_WIDE_LOAD = "LDG.E.128"


@dataclass(frozen=True)
class Listing:
    registers: int
    stack_bytes: int
    loads_in_flight: int  # of 16 bytes, in each thread
    instructions_per_load: float
    instructions_before_load: int
    loads_before_load: int
    # These three are on the whole healthy path. A 64-bit division is a call.
    spills: int
    calls: int
    atomics: int


def resources(cubin: bytes) -> dict[str, int]:
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", _dump(cubin, "-res-usage")))
    return {"registers": int(usage["REG"]), "stack_bytes": int(usage["STACK"])}


def _dump(cubin: bytes, what: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        tools = {"NVDISASM_PATH": triton.knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
        return subprocess.check_output(command, text=True, env=tools, stderr=subprocess.DEVNULL)


def read(cubin: bytes) -> Listing:
    code = _Code(_dump(cubin, "-sass"))
    # The first scan in the listing is the flat one. Of its two loops, one has no inner loop.
    loads = [at for at, name in enumerate(code.names) if name.startswith(_WIDE_LOAD)]
    loop = min((code.path(at, at.__eq__) for at in loads[:16]), key=len)
    before = code.path(0, loop[0].__eq__)
    peak = code.path(loop[0], lambda at: code.names[at].startswith(("RED.", "REDG", "ATOMG")))
    path = [*before, *loop, *peak, *code.path(code.next[peak[-1]][0], code.exits.__contains__)]
    in_flight = code.count(loop, _WIDE_LOAD)
    return Listing(
        **resources(cubin),
        loads_in_flight=in_flight,
        instructions_per_load=len(loop) / in_flight,
        instructions_before_load=len(before),
        loads_before_load=code.count(before, "LDG") - code.count(before, _WIDE_LOAD),
        spills=code.count(path, "STL", "LDL"),
        calls=code.count(path, "CALL"),
        atomics=code.count(path, "RED.", "REDG", "ATOMG"),
    )


class _Code:
    def __init__(self, text: str) -> None:
        lines = _INSTRUCTION.findall(text)
        places = {int(line[0], 16): at for at, line in enumerate(lines)}
        self.names: list[str] = [line[2] for line in lines]
        self.exits = {at for at, name in enumerate(self.names) if name == "EXIT"}
        self.next: list[list[int]] = []
        for at, (_, guard, name, operands) in enumerate(lines):
            is_jump = name.startswith(("BRA", "EXIT", "RET"))
            self.next.append([at + 1] if guard or "," in operands or not is_jump else [])
            if name.startswith("BRA"):
                self.next[at].append(places[int(operands.split()[-1], 16)])

    def path(self, start: int, is_goal: Callable[[int], bool]) -> list[int]:
        """The fewest instructions from `start` up to a goal, which is left out."""
        came_from, frontier = {start: -1}, deque([start])
        while True:
            at = frontier.popleft()
            if any(map(is_goal, self.next[at])):
                break
            for following in self.next[at]:
                if following not in came_from:
                    came_from[following] = at
                    frontier.append(following)
        path = [at]
        while (at := came_from[at]) >= 0:
            path.append(at)
        return path[::-1]

    def count(self, path: list[int], *prefixes: str) -> int:
        return sum(self.names[at].startswith(prefixes) for at in set(path))
