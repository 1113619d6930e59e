"""The outcome for one signal point, and its JSON form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from histforge.inference.results import CLs, Discovery, UpperLimit
from histforge.result import plain

FORMAT_VERSION = 1
OK = "ok"
TOY_KEYS = (
    *("CLs_obs_error", "CLs_obs_is_bound", "CLs_exp_error", "CLs_exp_is_bound"),
    *("limit_obs_error", "limit_exp_error", "ntoys", "seed"),
)


@dataclass(frozen=True, kw_only=True, slots=True, repr=False)
class Row:
    """One point of a scan. Unless its status is "ok" it has no numbers.

    `row[key]` gives an entry of the JSON form, such as "CLs_obs".

    Attributes:
        status: "ok", or why the point failed.
        z: The observed significance of an excess.
        conventional_z: The same from the nearest minima and the formulae, if that differs.
        toys: With toys, their number, seed and Monte Carlo errors, under the keys of the JSON form.
        region: Where several were scanned, the one that these numbers are from.
    """

    name: str
    values: tuple[float | str, ...] = ()
    status: str = OK
    cls: CLs | None = None
    limit: UpperLimit | None = None
    z: float | None = None
    conventional_z: float | None = None
    cross_section: float | None = None
    toys: Mapping[str, Any] | None = field(default=None, hash=False)
    region: str = ""

    @property
    def ok(self) -> bool:
        """Whether the point has results."""
        return self.status == OK

    @property
    def conventional(self) -> Row | None:
        """The row from the nearest minima and the asymptotic formulae, if any number differs."""
        cls, limit = self.cls and self.cls.conventional, self.limit and self.limit.conventional
        if cls is None and limit is None and self.conventional_z is None:
            return None
        z = self.z if self.conventional_z is None else self.conventional_z
        return replace(
            self,
            cls=cls or self.cls,
            limit=limit or self.limit,
            z=z,
            conventional_z=None,
            toys=None,
        )

    @property
    def p0(self) -> float | None:
        """The observed p-value of the background-only hypothesis."""
        return None if self.z is None else math.erfc(self.z / math.sqrt(2)) / 2

    @property
    def cross_section_limits(self) -> tuple[float, ...] | None:
        """The observed limit and the expected ones, in the unit of the cross section."""
        if self.limit is None or self.cross_section is None:
            return None
        return tuple(self.cross_section * mu for mu in (self.limit.observed, *self.limit.expected))

    def __getitem__(self, key: str) -> Any:
        return self.to_dict(limits=not self.ok)[key]

    def __repr__(self) -> str:
        if self.cls is None:
            return f"<Row {self.name!r} FAILED: {self.status}>"
        limit = f", {self.limit.poi} < {self.limit.observed:.4g}" if self.limit else ""
        return f"<Row {self.name!r}: CLs {self.cls.observed:.4g}{limit}>"

    def to_dict(self, labels: Sequence[str] = (), limits: bool = False) -> dict[str, Any]:
        """Return the JSON form. With `limits`, their keys are there even if the point failed."""
        row: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "values": plain(self.values),
            "labels": list(labels),
            "status": self.status,
        }
        row |= {"region": self.region} if self.region else {}
        row |= self.toys or {}
        conventional = self.conventional
        return (
            row | self._numbers(limits) | {"conventional": conventional and conventional._numbers()}
        )

    def _numbers(self, limits: bool = False) -> dict[str, Any]:
        row: dict[str, Any] = {"CLs_obs": None, "CLs_exp": None, "p0": self.p0, "Z": plain(self.z)}
        row |= {"limit_obs": None, "limit_exp": None} if limits else {}
        for result in filter(None, (self.cls, self.limit)):
            row |= result.to_dict()
        if self.cross_section is not None:
            found = plain(self.cross_section_limits)
            row["cross_section"] = self.cross_section
            row["xsec_limit_obs"] = found and found[0]
            row["xsec_limit_exp"] = found and found[1:]
        return row


def row_of(cls: CLs, excess: Discovery, limit: UpperLimit | None = None) -> Row:
    """Return the nameless row of a point's results."""
    conventional_z = excess.conventional.z if excess.conventional else None
    return noted(Row(name="", cls=cls, limit=limit, z=excess.z, conventional_z=conventional_z))


def noted(row: Row, *notes: str) -> Row:
    """Return a row whose test and limit have the same notes, as in its JSON form."""
    if row.cls is None or not (row.limit or notes):
        return row
    merged = tuple(dict.fromkeys((*row.cls.notes, *(row.limit.notes if row.limit else ()), *notes)))
    remarks: dict[str, Any] = {"notes": merged}
    for key in ("second_minimum", "at_bound"):
        remarks[key] = tuple(sorted({*getattr(row.cls, key), *getattr(row.limit, key, ())}))
    limit = row.limit and replace(row.limit, **remarks)
    return replace(row, cls=replace(row.cls, **remarks), limit=limit)


def row_from_dict(row: Mapping[str, Any]) -> Row:
    """Return the row of a JSON form that fits the schema."""
    ok, numbers = row["status"] == OK, {}
    if ok:
        numbers = _numbers(row)
        if row.get("conventional"):
            other = _numbers(row["conventional"])
            numbers["conventional_z"] = None if other["z"] == numbers["z"] else other["z"]
            for key in {"cls", "limit"} & other.keys() & numbers.keys():
                numbers[key] = numbers[key].beside(other[key])
    return Row(
        name=row["name"],
        values=tuple(math.nan if value is None else value for value in row["values"]),
        status=row["status"],
        cross_section=row.get("cross_section"),
        toys={key: row[key] for key in TOY_KEYS if key in row} or None,
        region=row.get("region", ""),
        **numbers,
    )


def _numbers(row: Mapping[str, Any]) -> dict[str, Any]:
    limit = {"limit": _limit(row)} if "limit_obs" in row else {}
    return {"cls": _cls(row), "z": _number(row["Z"]), **limit}


def _cls(row: Mapping[str, Any]) -> CLs:
    return CLs(
        mu=row["mu"],
        log_observed=_number(row["log_CLs_obs"], -math.inf),
        log_expected=tuple(_number(value, -math.inf) for value in row["log_CLs_exp"]),
        clsb=_number(row["CLsb"], math.nan),
        clb=_number(row["CLb"], math.nan),
        q=_number(row["q"]),
        q_asimov=_number(row["q_asimov"]),
        best=row["mu_hat"],
        half_deviance={fit: _number(value) for fit, value in row["half_deviance"].items()},
        **_remarks(row),
    )


def _limit(row: Mapping[str, Any]) -> UpperLimit:
    return UpperLimit(
        cl=row["cl"],
        observed=_number(row["limit_obs"]),
        expected=tuple(map(_number, row["limit_exp"])),
        quantiles=tuple(row["quantiles"]),
        **_remarks(row),
    )


def _remarks(row: Mapping[str, Any]) -> dict[str, Any]:
    lists = {key: tuple(row.get(key, ())) for key in ("second_minimum", "at_bound", "notes")}
    return {"poi": row["poi"], "calctype": row.get("calctype", "asymptotics"), **lists}


def _number(value: float | None, null: float = math.inf) -> float:
    return null if value is None else value
