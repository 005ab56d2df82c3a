"""The pieces of terminal output. Every string is escaped, and none is read as markup.

Output is plain when piped, and never wrapped or cropped, so that paths and commands can be copied
and searched for.
"""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from nanprobe.text import printable

_LABEL_WIDTH = 11


def line(text: str = "", style: str = "") -> None:
    _print(Text(printable(text), style))


def facts(pairs: Iterable[tuple[str, object]]) -> None:
    """Print a blank line, and then each label with its value."""
    shown = [(printable(label), printable(value)) for label, value in pairs]
    width = max([_LABEL_WIDTH, *(len(label) for label, _ in shown)])
    rows = [Text.assemble((f"{label:<{width}} ", "dim"), value) for label, value in shown]
    _print(Text("\n").join([Text(), *rows]))


def section(title: str, lines: Sequence[str]) -> None:
    """Print a blank line, a title and a list, or nothing if the list is empty."""
    if lines:
        line()
        line(title, "bold")
        for each in lines:
            line(f"- {each}")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # rich's own table takes a millisecond for each row, and `list` may have 10,000.
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for index, row in enumerate(cells):
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        text = "  ".join(padded).rstrip()
        if index:
            print(text)
        else:
            line(text, "bold")


def _print(text: Text) -> None:
    Console().print(text, soft_wrap=True)
