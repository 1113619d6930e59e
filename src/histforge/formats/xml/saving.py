"""XML elements and histograms as files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, indent, tostring

import numpy as np

from histforge.errors import InputError
from histforge.extras import require
from histforge.formats.names import unused_name
from histforge.formats.output import replacing
from histforge.formats.xml.files import Histogram


class Layout(NamedTuple):
    """Where the files go: `prefix`.xml, with the channels and the histograms in subfolders.

    Attributes:
        from_working_folder: Whether the paths inside start from the working folder, as pyhf
            writes them, and not from `folder`.
    """

    folder: Path
    channels: str = "config"
    histograms: str = "data"
    prefix: str = "FitConfig"
    from_working_folder: bool = False

    @property
    def top_file(self) -> Path:
        return self.folder / f"{self.prefix}.xml"

    @property
    def root_file(self) -> Path:
        return self.folder / self.histograms / "data.root"


def plain_name(name: str) -> str:
    """Return a name that is safe for a file, a histogram and a ROOT formula."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:150]


def save(
    functions: list[Element],
    channels: list[Element],
    measurements: list[Element],
    histograms: Mapping[str, Histogram],
    layout: Layout,
) -> None:
    """Write every file of a combination, the top-level one last."""
    uproot = require("uproot", "root")
    base = layout.folder if layout.from_working_folder else Path()
    stem = Path(layout.channels, layout.prefix)
    combination = Element("Combination", OutputFilePrefix=(base / stem).as_posix())
    combination.extend(functions)
    texts: dict[Path, bytes] = {}
    taken: set[str] = set()
    for channel in channels:
        name = plain_name(channel.attrib["Name"])
        # Some file systems do not tell upper from lower case.
        name += unused_name([name.lower()], taken)[len(name) :]
        taken.add(name.lower())
        channel.set("InputFile", (base / layout.histograms / layout.root_file.name).as_posix())
        texts[layout.folder / f"{stem}_{name}.xml"] = _text(channel)
        combination.append(Element("Input"))
        combination[-1].text = (base / f"{stem}_{name}.xml").as_posix()
    combination.extend(measurements)
    texts[layout.top_file] = _text(combination)
    for path in (layout.root_file, *texts):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(layout.root_file) as path, uproot.recreate(path, compression=None) as file:
        file.update({name: _th1(uproot, histogram) for name, histogram in histograms.items()})
    for target, text in texts.items():
        with replacing(target) as path:
            path.write_bytes(text)


def _text(element: Element) -> bytes:
    for value in (value for each in element.iter() for value in each.attrib.values()):
        if not value or not value.isprintable():
            raise InputError.of(f"XML cannot hold the name {value!r}", "Rename it first")
    indent(element)
    return tostring(element, encoding="unicode").encode() + b"\n"


def _th1(uproot: Any, histogram: Histogram) -> Any:
    """Return a TH1D with bins of unit width."""
    bins = len(histogram.contents)
    contents = np.pad(np.array(histogram.contents, dtype=">f8"), 1)
    variances = np.pad(np.square(histogram.errors or np.zeros(bins)).astype(">f8"), 1)
    identify = uproot.writing.identify
    axis = identify.to_TAxis("xaxis", "", bins, 0.0, float(bins))
    total = float(contents.sum())
    return identify.to_TH1x(None, "", contents, total, total, 0.0, 0.0, 0.0, variances, axis)
