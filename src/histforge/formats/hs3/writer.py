"""Specs as an HS3 document."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import histforge
from histforge.errors import InputError
from histforge.formats.hs3.distributions import Json, ModelWriter
from histforge.formats.hs3.names import Names
from histforge.spec import Parameter, Poisson, Spec


def write_hs3(specs: Mapping[str, Spec]) -> dict[str, Any]:
    """Return an HS3 0.2 document with an analysis for each measurement, the first as default.

    The layout is the one that ROOT 6.38 reads. What HS3 leaves open is under `misc.histforge`.

    Raises:
        InputError: If HS3 cannot express a model. It names the approximation that would help.
    """
    writer = _DocumentWriter(specs)
    for name, spec in specs.items():
        writer.add(name, spec)
    return writer.document()


class _DocumentWriter:
    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self.names = Names()
        for spec in specs.values():
            if type(spec) is not Spec:
                cause = "HS3 cannot express a simplified likelihood as a histfactory_dist"
                raise InputError.of(cause, "Keep it in its own format", file=spec.source)
        # Names that need no respelling come first, and so stay as they are.
        own = {parameter.name for spec in specs.values() for parameter in spec.parameters}
        for name in sorted(own, key=lambda name: (not name.isidentifier(), name)):
            self.names(name)
        self.specs = specs
        floors = Counter(s.floor for spec in specs.values() for s in spec.samples() if s.morphs)
        self.floor = max(floors, key=floors.__getitem__, default=None)
        self.floors: dict[str, dict[str, float | None]] = {}
        self.models: list[tuple[object, ModelWriter]] = []
        self.datasets: dict[object, str] = {}
        keys = ("analyses", "likelihoods", "data", "domains", "parameter_points")
        self.lists: dict[str, list[Json]] = {key: [] for key in keys}
        keys_of_root = ("ModelConfigs", "attributes", "combined_datasets", "combined_distributions")
        self.root: dict[str, Json] = {key: {} for key in keys_of_root}

    def add(self, measurement: str, spec: Spec) -> None:
        """Add one analysis, which shares the objects of an earlier one where they are equal."""
        name, first = self.names(measurement), not self.lists["analyses"]
        number, model = self._model(spec)
        distributions = [entry["name"] for entry in model.channels]
        labels = [each.removeprefix("model_") for each in distributions]
        index = {"index_cat": _numbered("channelCat", number), "labels": labels}
        index["indices"] = list(range(len(labels)))
        pdf, dataset = _numbered("simPdf", number), self._dataset(spec, number, model, labels)
        self.root["combined_distributions"][pdf] = index | {"distributions": distributions}
        self.root["combined_datasets"][dataset] = index
        for label in labels:  # Without the tag, ROOT integrates formulas numerically.
            for total in (f"model_{label}", f"{label}_model"):
                self.root["attributes"][total] = {"tags": ["BinnedLikelihood"]}
        config = "ModelConfig" if first else f"ModelConfig_{name}"
        self.root["ModelConfigs"][name] = {"mcName": config, "pdfName": pdf}
        data = [f"{dataset}_{label}" for label in labels]
        likelihood = {"name": name, "distributions": distributions, "data": data}
        if model.external:
            likelihood["aux_distributions"] = model.external
        self.lists["likelihoods"].append(likelihood)
        point = "default_values" if first else f"{name}_values"
        self.lists["analyses"].append(
            {
                "name": name,
                "likelihood": name,
                "parameters_of_interest": self._pois(spec),
                "domains": self._declare(name, point, spec, model),
                "init": point,
            }
        )

    def document(self) -> Json:
        """Return the document with every analysis that was added."""
        models = [model for _, model in self.models]
        groups = {
            group: list(map(self.names, members))
            for spec in self.specs.values()
            for group, members in spec.groups.items()
        }
        choices = {"shapesys": "relative", "gamma_range": "declared", "floor": self.floor}
        choices["default_analysis"] = self.lists["analyses"][0]["name"]
        optional: Json = {"floors": self.floors, "names": self.names.originals, "groups": groups}
        optional["offsets"] = {key: each for m in models for key, each in m.offsets.items()}
        package = {"name": "histforge", "version": histforge.__version__}
        return {
            "metadata": {"hs3_version": "0.2", "packages": [package]},
            "distributions": [entry for model in models for entry in model.channels]
            + [entry for model in models for entry in model.terms.values()],
            "functions": [entry for model in models for entry in model.functions.values()],
            **self.lists,
            "misc": {
                "histforge": choices | {key: value for key, value in optional.items() if value},
                "ROOT_internal": self.root,
            },
        }

    def _pois(self, spec: Spec) -> list[str]:
        return list(map(self.names, [spec.poi] if spec.poi else spec.pois))

    def _model(self, spec: Spec) -> tuple[int, ModelWriter]:
        fixed = {parameter.name for parameter in spec.parameters if parameter.fixed}
        key = (
            [(channel.name, channel.samples) for channel in spec.channels],
            {name: (type(term), *term[1:]) for name, term in spec.constraints.items()},
            {n for s in spec.samples() for each in s.bin_factors for n in each.parameters} & fixed,
        )
        for number, (other, model) in enumerate(self.models):
            if other == key:
                return number, model
        model = ModelWriter(spec, self.names, len(self.models))
        self.models.append((key, model))
        for channel, entry in zip(spec.channels, model.channels, strict=True):
            for sample, written in zip(channel.samples, entry["samples"], strict=False):
                if sample.morphs and sample.floor != self.floor:
                    floors = self.floors.setdefault(entry["name"], {})
                    floors[written["name"]] = sample.floor
        return len(self.models) - 1, model

    def _dataset(self, spec: Spec, number: int, model: ModelWriter, labels: list[str]) -> str:
        counts = tuple(channel.observed for channel in spec.channels)
        if (number, counts) not in self.datasets:
            name = self.datasets[number, counts] = _numbered("obsData", len(self.datasets))
            self.lists["data"] += [
                {
                    "name": f"{name}_{label}",
                    "type": "binned",
                    "axes": entry["axes"],
                    "contents": list(observed),
                }
                for label, entry, observed in zip(labels, model.channels, counts, strict=True)
            ]
        return self.datasets[number, counts]

    def _declare(self, analysis: str, point: str, spec: Spec, model: ModelWriter) -> list[str]:
        """Add the point and the domains of an analysis, and return the names of the domains."""
        parameters = list(spec.parameters)
        if spec.poi and all(parameter.name != spec.poi for parameter in parameters):
            parameters.append(Parameter(spec.poi, 1.0, 0.0))
        if "" in self.names.originals.values():
            parameters.append(Parameter("", 1.0, 0.0, 10.0, fixed=True))
        parameters = [each._replace(name=self.names(each.name)) for each in parameters]
        pois = self._pois(spec)
        observables, values = [], list(parameters)
        for name, term in spec.constraints.items():
            if name in model.implied or name in model.terms:
                low = 0.0 if isinstance(term, Poisson) else -math.inf
                nominal = Parameter(f"nom_{self.names(name)}", term.observed, low, fixed=True)
                observables.append(nominal)
                # Left out, a count follows the uncertainties when a patch changes them.
                follows = name in model.implied and term == Poisson(term[0], term[0]) and low == 0
                if not follows or len(self.specs) > 1:
                    values.append(nominal)
        entries = [{"name": p.name, "value": p.init, "const": bool(p.fixed)} for p in values]
        self.lists["parameter_points"].append({"name": point, "parameters": entries})
        domains = {
            f"{analysis}_parameters_of_interest": [p for p in parameters if p.name in pois],
            f"{analysis}_nuisance_parameters": [
                p for p in parameters if p.name not in pois and not p.fixed
            ],
            f"{analysis}_global_observables": observables,
        }
        # A domain of all the analysis's values, since a fixed parameter can be released.
        whole = "default_domain" if point == "default_values" else f"{analysis}_domain"
        domains = {name: each for name, each in ({whole: values} | domains).items() if each}
        self.lists["domains"] += [
            {"name": name, "type": "product_domain", "axes": list(map(_axis, members))}
            for name, members in domains.items()
        ]
        return list(domains)


def _axis(parameter: Parameter) -> Json:
    ends = {"min": parameter.low, "max": parameter.high}
    return {"name": parameter.name} | {key: end for key, end in ends.items() if math.isfinite(end)}


def _numbered(stem: str, number: int) -> str:
    return f"{stem}{number + 1}" if number else stem
