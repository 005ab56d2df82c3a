"""The report as one HTML file, with no script and no use of the network."""

import jinja2
from markupsafe import Markup

import nanprobe
from nanprobe.engines.profile import words_of
from nanprobe.operations.summary import kv_lengths, summarize, wording_of
from nanprobe.reports import content
from nanprobe.reports.blocks import spans
from nanprobe.reports.figures.batch import batch_figure
from nanprobe.reports.figures.damage import damage_figures
from nanprobe.reports.figures.peaks import peaks_figure
from nanprobe.reports.figures.ranks import ranks_figure
from nanprobe.reports.report import Report
from nanprobe.text import capitalized, clipped

_ROWS = 1024
_LENGTH = 2000


def render_page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("nanprobe.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"inline": _inline, "clipped": clipped}
    record = report.record
    return templates.get_template("page.html").render(
        version=nanprobe.__version__,
        record=record,
        title=content.title(record),
        summary=summarize(record),
        meaning=wording_of(record).meaning,
        tiles=_tiles(report),
        sections=content.sections(report, _ROWS),
        peaks=peaks_figure(record, report.timeline),
        damage=damage_figures(record, report.analysis),
        batch=batch_figure(record),
        ranks=ranks_figure(report.ranks) if words_of(record.environment).is_server else None,
    )


def _tiles(report: Report) -> list[tuple[str, object]]:
    record = report.record
    origin, batch, words = record.origin, record.batch, words_of(record.environment)
    replay = report.analysis.replay if report.analysis else None
    return [
        ("Kind", origin.kind),
        ("Layer", "none" if origin.layer is None else origin.layer),
        *([("Rank", origin.rank)] if words.is_server else []),
        (capitalized(words.length), kv_lengths(record) or "none"),
        (
            f"{capitalized(words.request)}s hit",
            f"{len(batch.affected):,} of {len(batch.requests):,}",
        ),
        ("Float32 reference", replay.reference.replace("_", "-") if replay else "not run"),
    ]


def _inline(value: object) -> Markup:
    pieces = spans(value, _LENGTH)
    return Markup().join(Markup("<code>%s</code>") % t if is_code else t for t, is_code in pieces)
