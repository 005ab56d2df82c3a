"""The report as the body of a GitHub issue."""

import re
from collections.abc import Iterator, Sequence

import nanprobe
from nanprobe.operations.summary import summarize, wording_of
from nanprobe.reports import content
from nanprobe.reports.blocks import Block, Bullets, Code, Commands, Facts, Prose, Table, spans
from nanprobe.reports.report import Report
from nanprobe.text import clipped

GITHUB_LIMIT = 65_536
# Rows in a table, and characters in a text. The last fits whatever the record holds.
_BOUNDS = ((64, 1500), (32, 500), (8, 200), (2, 60), (1, 24))
_FOLDED_ROWS = 16  # a longer table is folded away
_COMMAND_LENGTH = 1000


def render_markdown(report: Report) -> str:
    # Bytes are never fewer than characters, however GitHub counts those.
    texts = ("\n\n".join(_document(report, *bounds)) + "\n" for bounds in _BOUNDS)
    return next(text for text in texts if len(text.encode()) <= GITHUB_LIMIT)


def _document(report: Report, rows: int, length: int) -> Iterator[str]:
    record = report.record
    yield f"# {_inline(content.title(record), min(length, 250))}"
    yield _inline(summarize(record), length)
    meaning = wording_of(record).meaning
    yield f"**Cause:** {_inline(Code(record.cause), length)}. {meaning}".rstrip()
    for heading, blocks in content.sections(report, rows).items():
        yield f"## {heading}"
        yield from (_block(block, length) for block in blocks)
    yield (
        f"<sub>Written by nanprobe {nanprobe.__version__}, which leaves out prompts, token ids, "
        "keys, host names and paths.</sub>"
    )


def _block(block: Block, length: int) -> str:
    match block:
        case Prose(text, strong):
            return ("> " if strong else "") + _inline(text, length)
        case Bullets(items):
            return "\n".join(f"- {_inline(item, length)}" for item in items)
        case Facts(pairs):
            return _table(Table(("", ""), pairs), length)
        case Table():
            return _table(block, length)
        case Commands(lines):
            # No line starts with a backtick, so none can close the fence.
            return "\n".join(["```sh", *(clipped(line, _COMMAND_LENGTH) for line in lines), "```"])


def _table(table: Table, length: int) -> str:
    def line(cells: Sequence[object]) -> str:
        return f"| {' | '.join(_inline(cell, length, in_table=True) for cell in cells)} |"

    rule = "|".join("--:" if table.is_numeric(n) else "---" for n in range(len(table.headings)))
    text = "\n".join([line(table.headings), f"|{rule}|", *map(line, table.rows)])
    if len(table.rows) > _FOLDED_ROWS and any(table.headings):
        return f"<details><summary>{len(table.rows)} rows</summary>\n\n{text}\n\n</details>"
    return text


def _inline(value: object, length: int, *, in_table: bool = False) -> str:
    text = "".join(_code(text) if is_code else text for text, is_code in spans(value, length))
    if in_table:  # renderers disagree on a backslash before an escaped pipe
        return text.replace("\\|", "\\x5c|").replace("|", "\\|")
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)  # which would begin a list


def _code(text: str) -> str:
    """Wrap text in a code span, where GitHub makes no mention, link or emoji of it."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    gap = " " if len(fence) > 1 or text != text.strip() else ""
    return f"{fence}{gap}{text}{gap}{fence}"
