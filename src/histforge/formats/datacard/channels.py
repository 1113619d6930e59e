"""The channels of a card to those of a Spec."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from histforge.errors import InputError
from histforge.formats.datacard.card import Column, Entry, Faults, McStats, Nuisance
from histforge.formats.datacard.mc_stats import BinTerms, Process, factor_at
from histforge.formats.datacard.morphing import LOG_NORMAL, Variation, morphed_sample
from histforge.formats.datacard.parameters import Parameters
from histforge.formats.datacard.templates import Template, Templates
from histforge.formula import Formula
from histforge.spec import Channel, Sample, Scale

_DATA = "data_obs"
Effects = list[tuple[Nuisance, Entry]]


class Channels:
    """Lowers the channels of one card, and records their faults.

    Args:
        strengths: The parameter that scales each signal process, if one does.

    Attributes:
        bin_parameters: The names of the parameters that autoMCStats has added.
    """

    def __init__(
        self,
        templates: Templates,
        parameters: Parameters,
        strengths: Mapping[str, str],
        faults: Faults,
    ) -> None:
        self._card, self._templates, self._parameters = templates.card, templates, parameters
        self._strengths, self._faults = strengths, faults
        self._starts = {name: parameter.init for name, parameter in parameters.defined.items()}
        self.bin_parameters: list[str] = []
        self._columns: dict[str, list[Column]] = defaultdict(list)
        for column in self._card.rates:
            self._columns[column.channel].append(column)
        self._effects: dict[Column, Effects] = defaultdict(list)
        for nuisance in self._card.nuisances:
            for column, entry in nuisance.entries.items():
                self._effects[column].append((nuisance, entry))

    def lower(self, channel: str, name: str) -> Channel | None:
        """Return a channel under the name that it has in the model, or None if it has faults."""
        card, faults = self._card, self._faults
        faults_before = len(faults.problems)
        with faults.at(card.observation_place):
            observed = self._observed(channel)
        mc_stats = card.mc_stats.get(channel)
        processes = []
        for column in self._columns[channel]:
            with faults.at(card.place):
                if process := self._process(column, mc_stats):
                    processes.append(process)
        if len(faults.problems) > faults_before:
            return None
        with faults.at(card.place):
            self._check_processes(channel, processes, observed)
            samples = [process.sample for process in processes]
            observed = observed or self._background(name, samples)
            if mc_stats and mc_stats.threshold >= 0:
                samples = self._with_bin_terms(name, processes, mc_stats)
            return Channel(name=name, samples=tuple(samples), observed=observed)
        return None

    def _is_blinded(self, channel: str) -> bool:
        card = self._card
        if card.observations[channel] is not None or self._templates.exists(Column(channel, _DATA)):
            return False
        # An observation of −1 with a shapes line just for the data promises a histogram.
        is_named = any(Column(each, _DATA) in card.shapes for each in (channel, "*"))
        return not (is_named and card.observation_place != card.place)

    def _background(self, name: str, samples: list[Sample]) -> tuple[float, ...]:
        """Return the counts that stand for the data of a blinded channel."""
        values = self._parameters.without_signal()
        total = np.zeros(len(samples[0].nominal))
        for sample in samples:
            nominal = np.maximum(sample.nominal, -np.inf if sample.floor is None else sample.floor)
            if sample.renormalised:
                nominal *= sum(sample.nominal) / nominal.sum()
            total += factor_at(sample, values) * nominal
        if not np.isfinite(total).all():
            cause = f"a formula in the blinded channel {name!r} is not finite with no signal"
            raise InputError.of(cause, "Start its arguments elsewhere, or give an observation")
        self._card.observation_place.warn(
            f"channel {name!r} is blinded, so its expected background stands for the data",
            "Use the expected results only",
        )
        return tuple(total.clip(0).tolist())

    def _observed(self, channel: str) -> tuple[float, ...]:
        """Return the counts of a channel; none if it is blinded."""
        if self._is_blinded(channel):
            return ()
        stated = self._card.observations[channel]
        data = self._templates.nominal(Column(channel, _DATA))
        if data is None:
            if stated is None:
                cause = f"the counting channel {channel!r} has no observation"
                raise InputError.of(cause, "Give its number of events on an observation line")
            return (stated,)
        if stated is not None and abs(data.integral - stated) > (0.005 * stated or 0.01):
            cause = (
                f"the observation in {channel!r} is {stated:g}, but {_DATA} has {data.integral:g}"
            )
            raise InputError.of(cause, "Correct it, or write -1 to take the histogram's")
        if (data.contents < 0).any():
            cause = f"{_DATA} in channel {channel!r} has a negative bin"
            raise InputError.of(cause, "Give counts, with no background subtracted")
        return tuple(data.contents.tolist())

    def _process(self, column: Column, mc_stats: McStats | None) -> Process | None:
        """Return a column with all its factors, or None if its rate removes it."""
        effects = self._effects[column]
        sidebands = [effect for effect in effects if effect[0].kind == "gmN"]
        if not (self._card.rates[column] or sidebands):
            return None
        nominal = self._templates.nominal(column)
        rate = self._rate(column, nominal)
        if not (rate or sidebands):
            return None
        variations, scales = self._variations(column, nominal)
        is_signal = column.process in self._card.signals
        names = [self._strengths[column.process]] if column.process in self._strengths else []
        names += [name for name, _ in self._card.rate_params.get(column, [])]
        names += [nuisance.name for nuisance, _ in sidebands]
        if sidebands:
            rate = _sideband_weight(column, rate, sidebands)
        elif not (names or scales):
            rate = float(f"{rate:g}")  # As Combine writes it into its workspace.
        if nominal is None:
            sample, errors = Sample(name=column.process, nominal=(rate,)), np.zeros(1)
        else:
            if mc_stats:
                # The template stays in counts, which are those of N events in a sideband.
                rate = 1 / (sidebands[0][0].sideband or 1) if sidebands else 1.0
            elif not nominal.contents.sum():
                raise InputError.of(f"the histogram of {column} is empty", "Give it the rate 0")
            sample = morphed_sample(column.process, nominal, variations, rate, mc_stats)
            errors = rate * nominal.errors
        formulas = self._parameters.formulas
        sample = replace(
            sample,
            scales=(*scales, *sample.scales),
            factors=tuple(name for name in names if name not in formulas),
            formulas=tuple(Formula(name, formulas[name]) for name in names if name in formulas),
        )
        return Process(sample, errors, is_signal)

    def _rate(self, column: Column, nominal: Template | None) -> float:
        rate = self._card.rates[column]
        if rate == -1:
            if nominal is None:
                cause = f"the rate of {column} is -1, but it has no histogram to take it from"
                raise InputError.of(cause, "Give the rate, or a shapes line")
            return nominal.integral
        if nominal and rate and abs(nominal.integral - rate) > 0.01 * max(1, abs(rate)):
            cause = f"the rate of {column} is {rate:g}, but its histogram has {nominal.integral:g}"
            raise InputError.of(cause, "Correct it, or write -1 to take the histogram's")
        return rate

    def _variations(
        self, column: Column, nominal: Template | None
    ) -> tuple[list[Variation], list[Scale]]:
        """Return the shape nuisances and the log-normals of a column."""
        variations, scales = [], []
        line = self._templates.line(column)
        for nuisance, entry in self._effects[column]:
            kind = nuisance.kind
            with self._faults.at(nuisance.place):
                optional = kind.endswith("?")
                if kind.startswith("ln") or (
                    optional and not self._templates.varies(column, entry.template)
                ):
                    if entry.factors != (1, 1):
                        scales.append(Scale(nuisance.name, *entry.factors, LOG_NORMAL))
                elif kind == "gmN":
                    continue
                elif not (line and nominal):
                    nuisance.place.warn(f"{nuisance.name!r} does nothing to a counting channel")
                elif entry.down is not None:
                    cause = f"{nuisance.name!r} has both histograms and two numbers for {column}"
                    raise InputError.of(cause, "Give one number, the scale of the shape")
                else:
                    sides = self._templates.variation(line, column, entry.template)
                    variation = Variation(nuisance, entry.value, *sides)
                    variation.check(nominal, column)
                    variations.append(variation)
        return variations, scales

    def _check_processes(
        self, channel: str, processes: list[Process], observed: tuple[float, ...]
    ) -> None:
        if not processes:
            cause = f"every rate in channel {channel!r} is 0"
            raise InputError.of(cause, "Give it a process, or remove or mask the channel")
        bins = len(observed or processes[0].sample.nominal)
        other = "the data have" if observed else f"{processes[0].sample.name!r} has"
        for sample, _, _ in processes:
            if len(sample.nominal) != bins:
                cause = f"{Column(channel, sample.name)} has {len(sample.nominal)} bins"
                raise InputError.of(f"{cause}, but {other} {bins}", "Use one binning there")
        if all(process.is_signal for process in processes):
            remedy = "Check the process numbers: those up to 0 are signals"
            self._card.place.warn(f"channel {channel!r} has no background", remedy)

    def _with_bin_terms(self, name: str, processes: list[Process], line: McStats) -> list[Sample]:
        terms = BinTerms(name, processes, line, self._starts)
        if not terms.parameters:
            line.place.warn(
                f"autoMCStats adds nothing to channel {name!r}, which has no bin errors"
            )
        for parameter, constraint in terms.parameters:
            if parameter.name in self._parameters.defined:
                cause = f"autoMCStats needs the name {parameter.name!r}, which is taken"
                raise line.place.error(cause, "Rename the other parameter")
            self._parameters.add(parameter, constraint)
            self.bin_parameters.append(parameter.name)
        return terms.samples


def _sideband_weight(column: Column, rate: float, sidebands: Effects) -> float:
    """Return the yield per event in the sideband of a gmN."""
    nuisance, entry = sidebands[-1]
    if len(sidebands) > 1:
        raise nuisance.place.error(f"{column} has more than one gmN", "Keep one of them")
    implied = entry.value * nuisance.sideband
    if abs(implied - rate) > max(entry.value, 0.05 * max(1, rate)):
        cause = f"N times the weight is {implied:g}, but the rate of {column} is {rate:g}"
        raise nuisance.place.error(cause, "Correct one of the three")
    return entry.value
