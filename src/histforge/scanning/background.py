"""A background that is read, checked and lowered once, and then takes one signal after another."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeGuard

import torch

from histforge.errors import InputError, quantity
from histforge.formats.lowered import SpecReading
from histforge.formats.names import as_names
from histforge.inference.arguments import check_choice, check_strength, checked_quantiles
from histforge.inference.calculators import cls, discovery, upper_limit
from histforge.inference.fitter import Fitter
from histforge.inference.results import CLs, Discovery, UpperLimit
from histforge.inference.statistics import asimov_data
from histforge.model import Model, compile_specs
from histforge.scanning.gradient import LimitGradient, limit_gradient
from histforge.scanning.no_signal import without_signal
from histforge.scanning.signals import Point, load_signals
from histforge.scanning.template import Template
from histforge.scanning.yields import Checked, Host, Yields, bins_of
from histforge.spec import Spec
from histforge.workspace import Patch, Workspace, load, load_patch
from histforge.workspace.archive import Region
from histforge.workspace.patch_files import PatchFile

Data = Literal["observed", "prefit", "postfit"]


class Background:
    """A workspace that is ready for signals. Make one with `prepare`.

    A `signal` below is a dict of yields by channel, a flat array over all `bins`, a `Yields`
    with uncertainties, or a patch.

    Attributes:
        bins: The number of bins of each channel that is kept, in the order of a flat array.
    """

    def __init__(
        self,
        workspace: Workspace,
        measurement: str | None,
        poi: str | None,
        device: str | torch.device,
        drop: Collection[str],
        patches: Sequence[Patch],
        interpolation: Mapping[str, str] | None,
        floor: bool,
        verify: bool,
    ) -> None:
        self.workspace, self.measurement, self.poi = workspace, measurement, poi
        self.device = device
        self.drop, self.patches = as_names(drop), tuple(patches)
        self.interpolation, self.floor, self.verify = dict(interpolation or {}), floor, verify
        self._whole = workspace.reading.spec(measurement, poi, interpolation)
        self.bins = bins_of(self._whole.without(self.drop))
        self._template: Template | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The caches share objects with the workspace's reading, which a copy does not keep.
        settings = (self.measurement, self.poi, self.device, self.drop, self.patches)
        return Background, (self.workspace, *settings, self.interpolation, self.floor, self.verify)

    def __repr__(self) -> str:
        sizes = f"{quantity(len(self.bins), 'channel')}, {quantity(sum(self.bins.values()), 'bin')}"
        return f"<Background {self.workspace.reading.file or self.workspace.format}: {sizes}>"

    def cls(self, signal: Any, mu: float = 1.0, **options: Any) -> CLs:
        """Return CLs for one signal. The options are those of `histforge.cls`."""
        if (model := self._testable(signal)) is None:
            check_strength(mu)
            return without_signal(self.poi_name, mu, None)[0]
        return cls(model, mu, **options)

    def upper_limit(self, signal: Any, cl: float = 0.95, **options: Any) -> UpperLimit:
        """Return the limits on one signal. The options are those of `histforge.upper_limit`."""
        if (model := self._testable(signal)) is None:
            levels = cl, checked_quantiles(cl, options.get("quantiles"))
            return without_signal(self.poi_name, 1.0, levels)[2]
        return upper_limit(model, cl, **options)

    def discovery(self, signal: Any, mu: float = 1.0, **options: Any) -> Discovery:
        """Return p0 for one signal. The options are those of `histforge.discovery`."""
        if (model := self._testable(signal)) is None:
            check_strength(mu)
            return without_signal(self.poi_name, mu, None)[1]
        return discovery(model, mu, **options)

    def nll(
        self,
        signal: Any,
        mu: float | Sequence[float] = 1.0,
        *,
        data: Data = "observed",
        global_search: bool = True,
    ) -> Any:
        """Return −ln L, with its constants, minimised over the nuisance parameters.

        Where the data are impossible it is infinite.

        Args:
            mu: A signal strength, or several, which gives a list.
            data: The observed counts, or the background's Asimov data before or after its fit.
        """
        check_choice(data, Data, "a kind of data")
        model = self.model([self.signal(self._point(signal))])
        strengths = model.tensor(mu)
        for each in strengths.flatten().tolist():
            check_strength(each, -torch.inf)
        if data != "observed":
            model = model.with_data(asimov_data(model, expected=data, global_search=global_search))
        with model.running():
            fitter = Fitter(model, global_search)
            fits = fitter.fits(start=model.init.expand(strengths.numel(), -1))
            fits = fits.fixing(model.names.index(model.poi), strengths.flatten())
            minimum = fitter.run(fits)
            fitter.require(fits, minimum, "the profile fit", ~minimum.value.isnan())
            fitter.raise_failure()
            values = model.nll(minimum.point, fits.data)
            return values.masked_fill(minimum.value.isinf(), torch.inf).view_as(strengths).tolist()

    def limit_gradient(
        self, signal: Any, cl: float = 0.95, *, quantile: float = 0.5, global_search: bool = True
    ) -> LimitGradient:
        """Return the observed and one expected limit with their derivatives by every yield.

        The signal's relative uncertainties are held constant.
        """
        point = self._point(signal)
        if not has_template(point, self):
            cause = "a gradient needs a signal that is given as yields, on a full likelihood"
            raise InputError.of(cause, "For a patch or a simplified one, take finite differences")
        checked = self.host.check(point)
        template = template_for(self, [checked])
        model = template.model([checked])
        return limit_gradient(model, template.columns, cl, quantile, global_search)

    def compile(self, signal: Any) -> Model:
        """Return the model with one signal, for any other computation."""
        return compile_specs([self.spec(self._point(signal))], device=self.device)

    def spec(self, point: Point) -> Spec:
        """Return the Spec with a signal. It shares the samples that the signal leaves alone."""
        if isinstance(point, Yields):
            return self.host.inject(self.host.check(point, testable=False), point.name)
        patch = point.parse() if isinstance(point, PatchFile) else point
        if self.verify:
            self.workspace.verify(patch.digests, patch.file)
        return self._patched(patch)

    def signal(self, point: Point) -> Checked | Spec:
        """Return what `model` compiles of a point."""
        if has_template(point, self):
            return self.host.check(point, testable=False)
        return self.spec(point)

    def has_signal(self, signal: Checked | Spec) -> bool:
        """Return whether the POI changes any bin, or refuse a point that allows no test."""
        if isinstance(signal, Checked):
            if self.host.explains_all_events:
                return bool(signal.yields)
            signal = self.host.inject(signal)
        if problems := signal.impossible_bins():
            raise InputError(*problems)
        if (problem := signal.poi_problem()) is None:
            return True
        if not any(parameter.name == signal.poi for parameter in signal.parameters):
            # New events that the POI does not scale are a mistake in the patch, or in the name.
            old = {(c.name, s.name, s.nominal) for c in self._whole.channels for s in c.samples}
            samples = ((c.name, s) for c in signal.channels for s in c.samples if s.filled_bins)
            if not signal.poi or any((c, s.name, s.nominal) not in old for c, s in samples):
                raise InputError(problem)
        return False

    def model(self, signals: Sequence[Any]) -> Model:
        """Return one model with a member for each of some `signal`s of the same shape."""
        if isinstance(signals[0], Checked):
            return template_for(self, signals).model(signals)
        return compile_specs(signals, device=self.device)

    @property
    def poi_name(self) -> str:
        """What results call the signal strength."""
        return self._whole.poi or self.host.poi

    @cached_property
    def host(self) -> Host:
        """The background as yields see it."""
        return Host(self._patched() if self.patches else self._kept(self._whole), self._whole)

    @cached_property
    def all_bins(self) -> dict[str, int]:
        """The number of bins of every channel, dropped or not."""
        return bins_of(self._whole)

    @property
    def size(self) -> int:
        """Bins times parameters, by which the memory of a fit grows."""
        return sum(self.bins.values()) * (len(self._whole.parameters) + 1)

    @cached_property
    def _patchable(self) -> Workspace:
        """The workspace as a reading of JSON, from which patched ones inherit their samples."""
        is_lowered = isinstance(self.workspace.reading, SpecReading)
        return self.workspace.patch([]) if is_lowered else self.workspace

    def _patched(self, *signal: Patch) -> Spec:
        patches = (*signal, *self.patches)
        workspace = self._patchable.patch(*patches, verify=False, measurement=self.measurement)
        return self._kept(workspace.reading.spec(self.measurement, self.poi, self.interpolation))

    def _kept(self, spec: Spec) -> Spec:
        # A patch may have removed a dropped channel itself.
        present = [channel.name for channel in spec.channels if channel.name in self.drop]
        spec = spec.without(present) if present else spec
        return spec.with_floor() if self.floor else spec

    def _point(self, signal: Any) -> Point:
        if isinstance(signal, Yields | Patch | PatchFile):
            return signal
        signals = load_signals(signal).bind(self.all_bins, self.drop)
        if len(signals) != 1:
            raise InputError.of(f"these are {len(signals)} signals", "Give one, or use scan")
        return next(iter(signals))

    def _testable(self, signal: Any) -> Model | None:
        own = self.signal(self._point(signal))
        return self.model([own]) if self.has_signal(own) else None


def has_template(point: Point, background: Background) -> TypeGuard[Yields]:
    """Return whether a signal can go into a `Template`, and so needs no Spec of its own."""
    # A simplified likelihood has no per-bin factors, and next to nothing to lower.
    return isinstance(point, Yields) and type(background._whole) is Spec


def template_for(background: Background, signals: Sequence[Checked]) -> Template:
    """Return the model for signals of one `Kind`: the last one, if it will do."""
    template = background._template
    if template is None or not template.takes(signals):
        template = background._template = Template(background.host, signals, background.device)
    return template


def prepare(
    workspace: Any,
    measurement: str | None = None,
    poi: str | None = None,
    device: str | torch.device = "cpu",
    *,
    drop: Collection[str] = (),
    patches: Sequence[Any] = (),
    interpolation: Mapping[str, str] | None = None,
    floor: bool = False,
    verify: bool = True,
) -> Background:
    """Return a background that answers for one new signal after another, as global fits need.

    Args:
        workspace: A workspace, anything that `load` reads, or a region of an archive.
        poi: The signal strength; by default the measurement's. If the workspace has that
            parameter already, yields replace the samples that it multiplies.
        drop: Channels to leave out. Signals may still name them.
        patches: JSON Patches to apply for every signal, after the signal's own.
        verify: Whether to refuse a patchset's point if its digest is not this workspace's.
            The other arguments are those of `Workspace.compile`.
    """
    loaded = workspace.workspace if isinstance(workspace, Region) else load(workspace)
    given = [patches] if isinstance(patches, str | os.PathLike | Patch) else patches
    extra = [load_patch(patch) for patch in given]
    return Background(loaded, measurement, poi, device, drop, extra, interpolation, floor, verify)
