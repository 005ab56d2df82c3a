"""A small canvas for the page's figures, which are inline SVG.

Text enters as data, so it cannot become markup. The style sheet gives every colour, by class.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar
from xml.etree import ElementTree

from markupsafe import Markup

from nanprobe.incident.record import Origin
from nanprobe.text import clipped

T = TypeVar("T")
WIDTH = 920
CHARACTER = 7.0  # the width of one, with some to spare


@dataclass(frozen=True)
class Figure:
    caption: str
    svg: Markup | None = None  # with none, the caption says why
    legend: Sequence[tuple[str, str]] = ()  # each class, and what it stands for


class Canvas:
    def __init__(self, height: float, label: str) -> None:
        self._root = ElementTree.Element("svg", viewBox=f"0 0 {WIDTH} {height:.0f}", role="img")
        self._root.set("aria-label", label)
        self._paths: dict[str, list[str]] = {}

    def box(self, style: str, x: float, y: float, width: float, height: float) -> None:
        """Add a box. All boxes of one style share a path, which keeps 15,000 of them small."""
        left, top = round(x, 1), round(y, 1)
        right, bottom = round(x + width, 1), round(y + height, 1)
        self._paths.setdefault(style, []).append(
            f"M{left:g} {top:g}H{right:g}V{bottom:g}H{left:g}z"
        )

    def line(self, style: str, x1: float, y1: float, x2: float, y2: float) -> None:
        self._add("line", style, x1=x1, y1=y1, x2=x2, y2=y2)

    def dot(self, style: str, x: float, y: float, radius: float) -> None:
        self._add("circle", style, cx=x, cy=y, r=radius)

    def text(self, style: str, x: float, y: float, text: object, room: float = WIDTH) -> None:
        """Add text, centred on `y`. The style `end` or `middle` anchors it at `x`."""
        self._add("text", style, x=x, y=y + 4).text = clipped(text, int(room / CHARACTER))

    def tag(self, right: float, y: float, text: str) -> None:
        """Add a label that stays legible over anything."""
        width = len(text) * CHARACTER + 12
        self._add("rect", "tag", x=right - width, y=y - 10, width=width, height=20, rx=10)
        self.text("tagged middle", right - width / 2, y, text)

    def markup(self) -> Markup:
        self._flush()
        return Markup(ElementTree.tostring(self._root, encoding="unicode"))

    def _add(self, name: str, style: str, **numbers: float) -> ElementTree.Element:
        self._flush()
        attributes = {key: f"{round(value, 1):g}" for key, value in numbers.items()}
        return ElementTree.SubElement(self._root, name, {"class": style, **attributes})

    def _flush(self) -> None:
        for style, boxes in self._paths.items():
            ElementTree.SubElement(self._root, "path", {"class": style, "d": "".join(boxes)})
        self._paths.clear()


def runs(values: Iterable[T]) -> Iterator[tuple[T, int, int]]:
    """Yield each run of equal values, with its start and its stop."""
    start = 0
    for value, run in itertools.groupby(values):
        yield value, start, (start := start + sum(1 for _ in run))


def stride(room: float, each: float) -> int:
    """Choose a round number of items of size `each` that take at least `room`."""
    rounds = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return int(next(count for count in rounds if count * each >= room))


def site_label(name: str, layer: int | None) -> str:
    """Shorten a site's name to its layer and its last part, unless that part is only a number."""
    part = name.rpartition(".")[2]
    if layer is None or layer < 0:
        return name
    return ".".join(name.split(".")[-3:]) if part.isdigit() else f"layer {layer} {part}"


def origin_label(origin: Origin) -> str:
    return site_label(origin.site, origin.layer)
