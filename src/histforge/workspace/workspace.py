"""A workspace: a checked document that is never changed in place."""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from histforge.errors import DigestError, HistforgeWarning, InputError, Problem, suggest
from histforge.formats import read_document, read_source
from histforge.formats.base import Reading
from histforge.formats.names import as_names
from histforge.formats.output import indented_json, replacing
from histforge.formats.text import Source, collector_paused, read_json
from histforge.spec import Spec
from histforge.workspace.patch import Patch, apply_patch, load_patch

if TYPE_CHECKING:
    import torch

    from histforge.model import ChannelModel


class Workspace:
    """A likelihood as its file describes it. Make one with `load`."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        # Choosing a point changes the document, but patchsets know it as it was published.
        self._published: Workspace | None = None
        self._digests: dict[str, str] = {}

    @property
    def format(self) -> str:
        """The format of the document."""
        return self.reading.format

    @property
    def measurements(self) -> tuple[str, ...]:
        """The names of the measurements."""
        return self.reading.measurements

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the document."""
        return read_json(self.reading.document)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the document as JSON, gzipped if the name ends in .gz."""
        content = (indented_json(self.reading.document) + "\n").encode()
        with replacing(path) as draft:
            packs = os.fspath(path).endswith(".gz")
            draft.write_bytes(gzip.compress(content, mtime=0) if packs else content)

    def digest(self, algorithm: str = "sha256") -> str:
        """Return the hash by which patchsets identify this workspace."""
        if algorithm not in self._digests:
            self._digests[algorithm] = digest_of(self.reading.document, algorithm)
        return self._digests[algorithm]

    def verify(self, digests: Mapping[str, str], file: str = "") -> None:
        """Raise a DigestError unless a patchset's digests are this workspace's."""
        if self._published and any(self.digest(key) != digests[key].lower() for key in digests):
            self._published.verify(digests, file)
            return
        problems = [
            Problem(
                file=file,
                pointer=f"/metadata/digests/{algorithm}",
                cause=f"made for a workspace with the {algorithm} digest {expected}, but "
                f"{self.reading.file or 'this one'} has {self.digest(algorithm)}",
                remedy="Use the background that was published with it. If the channels and "
                "their order are known to be the same, pass --no-verify or verify=False",
            )
            for algorithm, expected in digests.items()
            if self.digest(algorithm) != expected.lower()
        ]
        if problems:
            raise DigestError(*problems)

    def patch(
        self, *patches: Source | Patch, verify: bool = True, measurement: str | None = None
    ) -> Workspace:
        """Return the workspace with JSON Patches applied in order.

        Args:
            patches: Paths, lists of operations, or points of a patchset.
            verify: Whether to refuse a patchset's point if its digest is not this workspace's.
            measurement: Whose settings the paths under `/parameters` mean; by default the first's.
        """
        if not patches:
            return self
        document = self.reading.document
        names = [self.reading.file or "workspace"]
        for patch in map(load_patch, patches):
            if verify:
                self.verify(patch.digests, patch.file)
            document = apply_patch(document, self._with_full_paths(patch, measurement))
            names.append(patch.name or patch.file or "patch")
        with collector_paused():
            return Workspace(read_document(document, " + ".join(names), self.reading))

    def spec(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        interpolation: Mapping[str, str] | None = None,
    ) -> Spec:
        """Return the neutral description of one measurement. The arguments are `compile`'s."""
        spec = self.reading.spec(measurement, poi, interpolation)
        names = [parameter.name for parameter in spec.parameters]
        if poi and spec.poi not in names:
            cause = f"the POI {poi!r} is not a parameter"
            raise InputError.of(cause, suggest(poi, names), file=spec.source)
        return spec

    def validate(self, measurement: str | None = None, poi: str | None = None) -> None:
        """Raise an InputError with all that would stop a fit or a test of any measurement.

        A background-only workspace, whose POI is not a parameter yet, is valid.
        """
        problems: list[Problem] = []
        for name in self.measurements if measurement is None else [measurement]:
            try:
                spec = self.spec(name, poi)
            except InputError as error:
                problems += error.problems
                continue
            problems += spec.impossible_bins() + spec.doubts()
        if problems:
            raise InputError(*dict.fromkeys(problems))

    def compile(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        device: str | torch.device = "cpu",
        *,
        interpolation: Mapping[str, str] | None = None,
        floor: bool = False,
        mask: Collection[str] = (),
        threads: int = 1,
    ) -> ChannelModel:
        """Return the likelihood as float64 tensors.

        Args:
            measurement: By default the first.
            poi: A parameter of interest in place of the measurement's; "" for none.
            device: Where the tensors live and the fits run, such as "cuda".
            interpolation: Codes in place of the defaults, which are
                {"histosys": "code4p", "normsys": "code4"}.
            floor: Whether to floor each sample at 0 after its histosys shifts, as ROOT does. A bin
                whose nominal yield is negative is left alone.
            mask: Channels to leave out.
            threads: CPU threads per fit. More than one only pays for thousands of bins, and
                only on cores that nothing else uses.
        """
        spec = self.spec(measurement, poi, interpolation)
        from histforge.model import compile_specs  # Documents alone do not need torch.

        spec = spec.without(as_names(mask)) if mask else spec
        return compile_specs([spec.with_floor() if floor else spec], device=device, threads=threads)

    if not TYPE_CHECKING:  # Type checkers would take this to mean that any attribute exists.

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"a Workspace has no attribute {name!r}. Fits and tests take a model: "
                "pass workspace.compile()"
            )

    def __repr__(self) -> str:
        return f"<Workspace {self.reading.file or self.format}>"

    def _with_full_paths(self, patch: Patch, measurement: str | None) -> Patch:
        """Accept patches written for pyhf's command line, which sees /parameters at the top."""
        index = 0 if measurement is None else self.reading.measurement_index(measurement)
        operations = [
            operation
            | {
                key: f"/measurements/{index}/config{operation[key]}"
                for key in ("path", "from")
                if str(operation.get(key)).split("/")[:2] == ["", "parameters"]
            }
            for operation in patch.operations
        ]
        is_pyhf = "measurements" in self.reading.document
        return replace(patch, operations=operations) if is_pyhf else patch


def digest_of(document: Any, algorithm: str = "sha256") -> str:
    """Return the hash of a parsed JSON document, as pyhf computes it."""
    known = sorted(name for name in hashlib.algorithms_guaranteed if "shake" not in name)
    if algorithm not in known:
        raise InputError.of(f"no digest {algorithm!r}", suggest(algorithm, known))
    text = json.dumps(document, sort_keys=True, ensure_ascii=False)
    return hashlib.new(algorithm, text.encode(errors="surrogatepass")).hexdigest()


def load(
    source: Source | Workspace,
    *,
    basedir: str | os.PathLike[str] | None = None,
    mass: float | None = None,
    point: str | None = None,
) -> Workspace:
    """Read and check a workspace from a path, a stream, stdin ("-"), a dict or a pyhf.Workspace.

    Files may be gzipped. The format is told from the content.

    Args:
        basedir: For XML and datacards, the folder that the paths inside start from.
        mass: For datacards, the value of $MASS.
        point: For HS3, the parameter point that gives the values and says which are constant.
    """
    if point is not None:
        # The second reading repeats the warnings that still apply.
        with warnings.catch_warnings(action="ignore", category=HistforgeWarning):
            published = load(source, basedir=basedir, mass=mass)
        return _at_point(published, point)
    if isinstance(source, Workspace):
        return source
    with collector_paused():
        return Workspace(read_source(source, basedir=basedir, mass=mass))


def _at_point(published: Workspace, point: str) -> Workspace:
    from histforge.formats.hs3 import with_point

    if not isinstance(point, str):
        raise InputError.of(f"the point is {point!r:.40}", "Give the name of a parameter point")
    file = published.reading.file
    if published.format != "hs3":
        cause = f"only HS3 has parameter points, and the format is {published.format}"
        remedy = "Leave point= or --point out. For a signal point of a patchset, use --name"
        raise InputError.of(cause, remedy, file=file)
    with collector_paused():
        chosen = Workspace(read_document(with_point(published.reading.document, point), file))
    chosen._published = published._published or published
    return chosen
