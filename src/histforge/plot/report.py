"""Every diagnostic of one model, as a single HTML page with no script and no outside file."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import histforge as hf
from histforge.errors import FitError, HistforgeWarning, InputError, quantity
from histforge.extras import require
from histforge.formats.output import check_writable, keeping, write_whole
from histforge.plot import curves, parameters, stacks
from histforge.result import Table, html_table

if TYPE_CHECKING:
    from histforge.inference.arguments import Expectation
    from histforge.inference.best_fit import Bounds

Section = Callable[[], Iterator[str]]

_LONG_TABLE = 16
_PANELS_PER_FIGURE = 24
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 72rem; margin: 0 auto; padding: 1rem 1.5rem 4rem; overflow-wrap: anywhere; }
nav a { margin-right: 1rem; white-space: nowrap; display: inline-block; color: #23569b; }
h2 { border-bottom: 1px solid #ccc; margin-top: 2.5rem; }
img { display: block; max-width: 100%; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.8rem 0; }
caption { text-align: left; font-weight: 600; padding-bottom: 0.3rem; }
th, td { padding: 0.15rem 0.7rem; text-align: right; border-bottom: 1px solid #e4e4e4; }
th:first-child, td:first-child { text-align: left; }
summary { cursor: pointer; color: #23569b; margin: 0.4rem 0; }
.numbers { overflow-x: auto; overflow-wrap: normal; }
.note, .failure { border-left: 4px solid #e0a800; background: #fff8e1; padding: 0.4rem 0.8rem; }
.failure { border-color: #c62828; background: #fdecea; }
"""


def report(
    model: hf.Model,
    path: str | os.PathLike[str] | None = None,
    *,
    title: str = "Fit report",
    toys: int | None = None,
    seed: int = 0,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> str:
    """Run the fits and diagnostics, and return the page. Needs the extra `plot`.

    A section that fails says so on the page, with a warning. If the best fit fails, this raises.

    Args:
        path: A file to write the page to.
        toys: For the goodness of fit. The other arguments are those of `interval`.
    """
    pyplot = require("matplotlib.pyplot", "plot")
    if path is not None:
        check_writable(path)
    sections = _Sections(model, toys, seed, bounds, global_search).chosen()
    with pyplot.ioff():
        bodies = [_attempt(name, section) for name, section in sections.items()]
    links = "".join(f'<a href="#s{i}">{name}</a>' for i, name in enumerate(sections))
    size = (
        f"{quantity(len(model.bin_labels()), 'channel')}, {quantity(len(model.names), 'parameter')}"
    )
    page = "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{escape(title)}</h1><p>{size}. Made by histforge {hf.__version__}.</p>",
            f"<nav>{links}</nav>",
            *(
                f'<section id="s{index}"><h2>{name}</h2>{body}</section>'
                for index, (name, body) in enumerate(zip(sections, bodies, strict=True))
            ),
            "</body></html>\n",
        ]
    )
    if path is not None:
        with keeping(page):
            write_whole(Path(path), [page])
    return page


class _Sections:
    """Each method yields the HTML of one section."""

    def __init__(
        self, model: hf.Model, toys: int | None, seed: int, bounds: Bounds | None, search: bool
    ) -> None:
        self.model, self.toys, self.seed, self.search = model, toys, seed, search
        self.options: dict[str, Any] = {"bounds": bounds, "global_search": search}
        self.fitted = hf.pulls(model, **self.options)
        # A remark on the best fit comes with every result, and is worth reading once.
        self.said: set[str] = set()

    def chosen(self) -> dict[str, Section]:
        measured = self.model.poi_problem() is None and self.model.poi in self.fitted.parameters
        on_poi: dict[str, Section] = {
            "Likelihood": self.likelihood,
            "Limit and significance": self.limit,
            "Ranking": self.ranking,
            "Breakdown": self.breakdown,
        }
        return (on_poi if measured else {"Parameter of interest": self.no_poi}) | {
            "Goodness of fit": self.goodness,
            "Pulls": self.pulls,
            "Correlations": self.correlations,
            "Post-fit yields": partial(self.yields, "postfit"),
            "Pre-fit yields": partial(self.yields, "prefit"),
        }

    def no_poi(self) -> Iterator[str]:
        problem = self.model.poi_problem() or f"{self.model.poi} is fixed."
        yield f"<p>There is no interval, limit or ranking: {escape(str(problem))}</p>"

    def likelihood(self) -> Iterator[str]:
        yield self.numbers(hf.interval(self.model, **self.options).table())
        scans = {"Total": hf.likelihood_scan(self.model, **self.options)}
        if self.model.priors():
            scans["Statistical"] = hf.likelihood_scan(
                self.model, freeze="constrained", **self.options
            )
        ax = None
        for name, scan in scans.items():
            ax = curves.likelihood_scan(scan, ax, label=name)
        yield _image(ax, "Profile likelihood")
        yield self.numbers(scans["Total"].table())

    def limit(self) -> Iterator[str]:
        curve = hf.cls_curve(self.model, global_search=self.search)
        yield _image(curves.cls_curve(curve), "CLs with its expected bands")
        yield self.numbers(curve.limit.table())
        yield self.numbers(curve.table())
        yield self.numbers(hf.discovery(self.model, global_search=self.search).table())

    def ranking(self) -> Iterator[str]:
        result = hf.ranking(self.model, method="covariance", prefit=True, **self.options)
        # Refits would mostly leave a POI on its bound, and so show nothing.
        if result.poi_at_bound:
            yield "<p>These impacts are predicted from the covariance.</p>"
        else:
            result = hf.ranking(self.model, prefit=True, **self.options)
        yield _image(parameters.ranking(result), "The largest impacts")
        yield self.numbers(result.table())

    def breakdown(self) -> Iterator[str]:
        result = hf.breakdown(self.model, **self.options)
        yield _image(parameters.breakdown(result), "Parts of the uncertainty")
        yield self.numbers(result.table())

    def goodness(self) -> Iterator[str]:
        result = hf.goodness_of_fit(self.model, toys=self.toys, seed=self.seed, **self.options)
        yield _image(curves.goodness_of_fit(result), "Goodness of fit")
        yield self.numbers(result.table())

    def pulls(self) -> Iterator[str]:
        yield _image(parameters.pulls(self.fitted), "Pulls and constraints")
        yield self.numbers(self.fitted.table())

    def correlations(self) -> Iterator[str]:
        result = hf.correlations(self.model, **self.options)
        yield _image(parameters.correlations(result), "Correlation matrix")
        yield self.numbers(result.table())

    def yields(self, stage: Expectation) -> Iterator[str]:
        result = hf.yields(self.model, stage, **self.options)
        yield _image(stacks.yields(result)[0], f"{result.title} yields")
        # The summary already shows all there is to a channel with one bin.
        binned = [name for name, channel in result.channels.items() if len(channel.data) > 1]
        binned = binned[: stacks.MOST_PANELS] if len(result.channels) > 1 else []
        for start in range(0, len(binned), _PANELS_PER_FIGURE):
            figure = stacks.channels(result, binned[start : start + _PANELS_PER_FIGURE])
            yield _image(figure, f"{result.title} yields by bin")
        if len(binned) == stacks.MOST_PANELS:
            yield f"<p>The bins of the first {len(binned)} channels are drawn.</p>"
        yield self.numbers(result.table())
        if any(len(channel.data) > 1 for channel in result.channels.values()):
            yield self.numbers(result.table(by_bin=True))

    def numbers(self, table: Table) -> str:
        """Return a table, folded if it is long, with the notes that are new in plain view."""
        notes = [note for note in table.notes if note not in self.said]
        self.said.update(notes)
        html = f'<div class="numbers">{html_table(table._replace(notes=()))}</div>'
        if len(table.rows) > _LONG_TABLE:
            summary = f"{escape(table.title)} ({len(table.rows)} rows)"
            html = f"<details><summary>{summary}</summary>{html}</details>"
        return html + "".join(f'<p class="note">{escape(note)}</p>' for note in notes)


def _attempt(name: str, section: Section) -> str:
    parts: list[str] = []
    try:
        parts.extend(section())
    except (FitError, InputError) as error:
        warnings.warn(f"The section {name!r} failed: {error}", HistforgeWarning, stacklevel=4)
        parts.append(f'<p class="failure">FAILED: {escape(str(error))}</p>')
    return "\n".join(parts)


def _image(drawing: Any, description: str) -> str:
    """Return a figure as an image, inside which no text can act on the page, and close it."""
    figure, buffer = drawing.figure, io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    require("matplotlib.pyplot", "plot").close(figure)
    source = base64.b64encode(buffer.getvalue()).decode("ascii")
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{source}">'
