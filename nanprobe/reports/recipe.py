"""A report's section on how to reproduce the fault."""

import math
import shlex
from collections.abc import Iterator

from nanprobe.engines.profile import profile_of, words_of
from nanprobe.incident import Cause
from nanprobe.operations.summary import kv_lengths
from nanprobe.reports.blocks import Block, Commands, Prose
from nanprobe.reports.report import Report
from nanprobe.text import duration


def recipe(report: Report) -> Iterator[Block]:
    """Say how to reproduce the fault. No real path is named, since paths hold users' names."""
    record, reproducer = report.record, report.reproducer
    if reproducer.build:
        yield Prose(reproducer.build)
    if reproducer.test:
        yield Prose(
            f"{reproducer.finding} This test makes random operands from seeds, and needs neither "
            "the model nor nanprobe.".lstrip()
        )
        # The quotes keep the shell from reading anything in it.
        opening, closing = "cat > test_kernel.py <<'EOF'", ["EOF", "pytest test_kernel.py"]
        yield Commands([opening, *reproducer.test.splitlines(), *closing])
    elif report.analysis:
        yield Prose(
            "The saved operands run again without the model. "
            + ("They are in this report's bundle." if report.snapshot else "")
        )
        share = ["nanprobe report INCIDENT -o bundle.zip --tensors  # by the reporter, if asked"]
        replays = ["nanprobe replay bundle.zip  # the reference alone: it cannot call this kernel"]
        if reproducer.can_call_kernel:
            replays = [
                "nanprobe replay bundle.zip                        # reference, kernel, what-ifs",
                "nanprobe replay bundle.zip --script test_it.py    # a test without nanprobe",
                "nanprobe minimize bundle.zip -o small.safetensors # the smallest failing case",
            ]
        yield Commands([*([] if report.snapshot else share), *replays])
    words, uptime = words_of(record.environment), record.environment.get("uptime_seconds")
    traffic = f"It struck in {words.step} {record.step:,}"
    if isinstance(uptime, int | float) and 0 <= uptime < math.inf:
        traffic += f", {duration(uptime)} after the start"
    if phases := sorted({words.name_phase(each.phase) for each in record.batch.affected}):
        is_cut = any(link.relation == "minimized_from" for link in record.links)
        traffic += ". Cut down, it is" if is_cut else ", in"
        traffic += f" a {' and a '.join(phases)} at {words.length} {kv_lengths(record)}"
    if serve_command := profile_of(record.environment).serve_command:
        yield Prose(
            f"To try it on a server, start with the options that the record shows. {traffic}."
        )
        audit = "NANPROBE_AUDIT=1 " if record.cause == Cause.MISMATCH else ""
        yield Commands([f"NANPROBE=1 {audit}{shlex.join(serve_command(record))}"])
    else:
        yield Prose(f"To see it again, run the model under nanprobe.attach. {traffic}.")
