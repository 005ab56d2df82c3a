"""Says which build of a kernel the server had, and what a script needs to call the makers'."""

import re

from nanprobe.engines.profile import recorded_versions
from nanprobe.incident.record import Record
from nanprobe.operations.common.call import Call, Kernel

_VERSION = re.compile(r"\d[\w.+]{0,60}", re.ASCII)  # no other text may enter a script


def describe_build(record: Record, kernel: Kernel) -> str:
    versions = recorded_versions(record).items()
    known = [f"{name} {version}" for name, version in versions if _VERSION.fullmatch(version)]
    sentences = [f"It was recorded with {', '.join(known)}."] if known else []
    if fork := kernel.fork:
        sentences.append(
            f"vLLM's {kernel.name} is its own fork of {fork.project}, at the commit that "
            f"cmake/external_projects/{fork.pinned_in} names in that release."
        )
    return " ".join(sentences)


def describe_needs(kernel: Kernel, call: Call, *others: str) -> str:
    packages = [*dict.fromkeys(["torch", *others, *(call.packages or kernel.packages)])]
    builds = call.builds
    if builds and builds.upstream:
        packages = [*dict.fromkeys([*(x for x in packages if x != "vllm"), builds.package])]
        why = (
            f" Where vLLM is installed it runs vLLM's {builds.part}, as the server did, unless "
            "KERNEL_FROM=upstream is set."
        )
    elif lacking := (builds.why_only_vllm if builds else kernel.why_only_vllm):
        why = f" It cannot do without vLLM, because {lacking}."
    else:
        why = " Only vLLM has this kernel." if "vllm" in packages else ""
    return f"This file needs {', '.join(packages[:-1])} and {packages[-1]}.{why}"
