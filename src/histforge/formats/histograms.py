"""Histograms in ROOT files, read through uproot."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from histforge.errors import InputError, suggest
from histforge.extras import require

Values = NDArray[np.float64]

GIVE_BASEDIR = "Give the folder that relative paths start from with --basedir or basedir="
_HISTOGRAM_CLASS = re.compile(r"TH[123][CSILFD]")


class HistogramFiles:
    """Opens each ROOT file once. Use it as a context manager, which closes them."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[Any, dict[str, str]]] = {}
        self._read: dict[tuple[str, str], tuple[Values, Values]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for directory, _classes in self._open.values():
            directory.close()
        self._open.clear()

    def contains(self, path: str | os.PathLike[str], name: str) -> bool:
        """Return whether a file has an object of that name, which may include folders."""
        return _key(name) in self._file(os.fspath(path))[1]

    def read(self, path: str | os.PathLike[str], name: str) -> tuple[Values, Values]:
        """Return a histogram's contents and errors, without underflow and overflow.

        With several axes the first runs fastest, as in ROOT's numbering of bins.
        """
        address = (os.fspath(path), _key(name))
        if address not in self._read:
            self._read[address] = self._histogram(*address)
        contents, errors = self._read[address]
        return contents.copy(), errors.copy()

    def _histogram(self, file: str, name: str) -> tuple[Values, Values]:
        directory, classes = self._file(file)
        if name not in classes:
            raise InputError.of(f"no histogram {name!r}", suggest(name, classes), file=file)
        if not _HISTOGRAM_CLASS.fullmatch(classes[name]):
            cause = f"{name!r} is a {classes[name]}, not a histogram"
            raise InputError.of(cause, "Name a TH1, TH2 or TH3", file=file)
        try:
            histogram = directory[name]
            contents = np.asarray(histogram.values(), dtype=np.float64).ravel("F")
            variances = np.asarray(histogram.variances(), dtype=np.float64).ravel("F")
        except Exception as error:  # A damaged file fails in many ways inside uproot.
            raise _unreadable(f"the histogram {name!r}", error, file) from None
        if not (np.isfinite(contents).all() and np.isfinite(variances).all()):
            cause = f"the histogram {name!r} has a content or an error that is not finite"
            raise InputError.of(cause, "Correct the step that produced it", file=file)
        # Without stored weights the variance is the content, which may be negative.
        return contents, np.sqrt(np.abs(variances))

    def _file(self, file: str) -> tuple[Any, dict[str, str]]:
        """Return the top folder of a file, and the class of every object in it."""
        if file not in self._open:
            uproot = require("uproot", "root")
            if not os.path.isfile(file):
                raise InputError.of("no such ROOT file", GIVE_BASEDIR, file=file)
            try:
                # A path object and this handler keep uproot from taking the name for a URL.
                directory = uproot.open(Path(file).absolute(), handler=uproot.MemmapSource)
                self._open[file] = directory, directory.classnames(cycle=False)
            except Exception as error:
                raise _unreadable("the file", error, file) from None
        return self._open[file]


def _key(name: str) -> str:
    return "/".join(part for part in name.split("/") if part)


def _unreadable(what: str, error: Exception, file: str) -> InputError:
    reason = str(error).strip().partition("\n")[0][:120] or type(error).__name__
    return InputError.of(f"{what} cannot be read: {reason}", "Give a complete ROOT file", file=file)
