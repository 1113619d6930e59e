"""The channels and samples of a workspace that is being built."""

from __future__ import annotations

import math
import warnings
from typing import Any, Self

import numpy as np

from histforge import formula as formulas
from histforge.errors import HistforgeWarning, InputError
from histforge.formula import Expression, Formula, PerBin

# A number, a list, an array, or a histogram with the Unified Histogram Interface.
Bins = Any
Json = dict[str, Any]


class ChannelBuilder:
    """One channel of a `WorkspaceBuilder`."""

    def __init__(self, name: str, observed: Bins) -> None:
        self.name = name
        self.samples: list[SampleBuilder] = []
        self._edges: list[np.ndarray] | None = None
        self.observed = self.values(observed, "the observation")

    def sample(self, name: str, yields: Bins) -> SampleBuilder:
        """Add a sample, and return it to add modifiers to."""
        self.samples.append(SampleBuilder(self, name, yields))
        return self.samples[-1]

    def values(self, bins: Bins, what: str) -> list[float]:
        """Return one number per bin. Several axes are flattened, the last running fastest."""
        what = f"{what} of channel {self.name!r}"
        if _is_histogram(bins):
            self._check_histogram(bins, what)
            bins = bins.values()
        try:
            values = np.asarray(bins, dtype=float).ravel()
        except (TypeError, ValueError, OverflowError):
            values = np.array([math.nan])
        if not values.size or not np.isfinite(values).all():
            remedy = "Give finite numbers, as a list, an array or a histogram"
            raise InputError.of(f"{what} is not a number for each bin", remedy)
        return values.tolist()

    def names_of_type(self, *types: str) -> set[str]:
        """Return the names of the channel's modifiers that have one of some types."""
        return {m["name"] for s in self.samples for m in s.entry["modifiers"] if m["type"] in types}

    def parameter_counts(self) -> dict[str, int]:
        """Return how many parameters each modifier name has here."""
        scalars = self.names_of_type("normfactor", "normsys", "histosys", "lumi")
        vectors = self.names_of_type("staterror", "shapesys", "shapefactor")
        return dict.fromkeys(scalars, 1) | dict.fromkeys(vectors, len(self.observed))

    def _check_histogram(self, histogram: Any, what: str) -> None:
        if str(getattr(histogram, "kind", "")).endswith("MEAN"):
            raise InputError.of(f"{what} is a profile", "Give a histogram of counts or weights")
        edges = [np.asarray(list(axis)) for axis in histogram.axes]
        self._edges = self._edges or edges
        if len(edges) != len(self._edges) or not all(map(_same_axis, edges, self._edges)):
            remedy = "Use one binning throughout a channel, or give plain arrays"
            raise InputError.of(f"{what} has other bin edges than its first histogram", remedy)


class SampleBuilder:
    """One sample of a channel. Each method adds a modifier and returns the sample."""

    def __init__(self, channel: ChannelBuilder, name: str, yields: Bins) -> None:
        self._channel, self._label = channel, f"sample {name!r}"
        nominal = channel.values(yields, self._label)
        self._variances: Any = yields.variances() if _is_histogram(yields) else None
        self.entry: Json = {"name": name, "data": nominal, "modifiers": []}
        self.formulas: list[Formula] = []

    def normfactor(self, name: str) -> Self:
        """Multiply the sample by a free parameter."""
        return self._add(name, "normfactor")

    def normsys(self, name: str, low: float, high: float) -> Self:
        """Multiply the sample by `low` at −1σ and by `high` at +1σ."""
        what = f"a factor of {name!r}"
        return self._add(
            name, "normsys", {"lo": finite_number(low, what), "hi": finite_number(high, what)}
        )

    def histosys(self, name: str, low: Bins, high: Bins) -> Self:
        """Give the sample the yields `low` at −1σ and `high` at +1σ."""
        sides = {"lo_data": self._values(low, name), "hi_data": self._values(high, name)}
        return self._add(name, "histosys", sides)

    def staterror(self, uncertainties: Bins = None, name: str | None = None) -> Self:
        """Share the channel's Gaussian factor per bin, by default with the histogram's errors."""
        name = name or f"staterror_{self._channel.name}"
        return self._add(name, "staterror", self._uncertainties(uncertainties, name))

    def shapesys(self, name: str, uncertainties: Bins = None) -> Self:
        """Add a Poisson factor per bin for absolute uncertainties, by default the histogram's."""
        errors = self._uncertainties(uncertainties, name)
        if any(e and not value for e, value in zip(errors, self.entry["data"], strict=False)):
            text = f"{name!r} has no effect where {self._label} is 0. Use a histosys for that bin."
            warnings.warn(text, HistforgeWarning, stacklevel=2)
        return self._add(name, "shapesys", errors)

    def shapefactor(self, name: str) -> Self:
        """Multiply each bin by a free parameter."""
        return self._add(name, "shapefactor")

    def lumi(self) -> Self:
        """Multiply the sample by the luminosity factor."""
        return self._add("lumi", "lumi")

    def formula(self, text: str, /, **constants: Bins) -> Self:
        """Multiply the sample by a function of parameters, such as "1 + a * c + b * c^2".

        Args:
            constants: The names that stand for a number, or for one number per bin.
        """

        def resolve(name: str) -> Expression:
            if name not in constants:
                return name
            values = self._values(constants[name], name)
            if len(values) not in (1, bins := len(self.entry["data"])):
                cause = f"{name!r} on {self._label} has {len(values)} values for {bins} bins"
                raise InputError.of(cause, "Give one value, or one per bin")
            return values[0] if len(values) == 1 else PerBin(tuple(values))

        name = f"{self._channel.name}_{self.entry['name']}_formula{len(self.formulas)}"
        self.formulas.append(Formula(name, formulas.parse(text, resolve)))
        return self

    def _add(self, name: str, kind: str, data: Any = None) -> Self:
        self.entry["modifiers"].append({"name": name, "type": kind, "data": data})
        return self

    def _values(self, bins: Bins, name: str) -> list[float]:
        return self._channel.values(bins, f"{name!r} on {self._label}")

    def _uncertainties(self, given: Bins, name: str) -> list[float]:
        if given is None and self._variances is None:
            cause = f"{name!r} needs uncertainties, and {self._label} came without variances"
            raise InputError.of(cause, "Give them, or a histogram with weighted storage")
        errors = self._values(np.sqrt(np.abs(self._variances)) if given is None else given, name)
        if min(errors) < 0:
            raise InputError.of(f"{name!r} has a negative uncertainty", "Give values of 0 or more")
        return errors


def _is_histogram(value: Any) -> bool:
    return hasattr(value, "axes") and callable(getattr(value, "values", None))


def _same_axis(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape == other.shape and one.dtype.kind == other.dtype.kind == "f":
        return bool(np.allclose(one, other, rtol=1e-6, atol=1e-9 * np.ptp(one)))
    return np.array_equal(one, other)


def finite_number(value: Any, what: str) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, OverflowError):
        pass
    raise InputError.of(f"{what} is {value!r}", "Give a finite number")
