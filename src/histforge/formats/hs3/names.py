"""Names that ROOT accepts, for those of a model and for the objects that a writer adds."""

from __future__ import annotations

import re
from itertools import count

from histforge.formats.names import unused_name

# ROOT keeps all objects in one namespace, and gives these forms to the ones it makes.
_RESERVED_START = re.compile(r"nom_|model_|obs_x_|[^A-Za-z]|$")
_RESERVED_END = re.compile(
    r"(Constraint|_constraint|_model|_mean|_tau|_sigma|_poisMean|^(channelCat|simPdf|obsData|ModelConfig)\d*)$"
)

# What ROOT makes of each kind of object. Channel A with sample b_c would clash with A_b and c.
_DERIVED = {
    "channel": ("model_{name}", "mc_stat_{name}"),
    "sample": (
        *(f"model_{{channel}}_{{name}}_{end}" for end in ("shapes", "scaleFactors", "binWidth")),
        *(f"{start}_model_{{channel}}_{{name}}" for start in ("hist", "histoSys")),
        "{name}_{channel}_epsilon",
    ),
    "shapesys": ("{channel}_{name}_ShapeSys",),
}


class Names:
    """Gives each name one spelling, which no other has.

    Attributes:
        originals: The model's name for each spelling that differs from it.
    """

    def __init__(self) -> None:
        self.originals: dict[str, str] = {}
        self._spellings: dict[tuple[str, object], str] = {}
        self._taken: set[str] = set()

    def __call__(self, name: str, variant: object = None) -> str:
        """Return the spelling of a name. Each variant of it gets another."""
        if (name, variant) not in self._spellings:
            plain = re.sub(r"[^A-Za-z0-9_]", "_", re.sub(r"\[(\d+)\]$", r"_bin_\1", name))
            plain = f"p_{plain}" if _RESERVED_START.match(plain) else plain
            spelling = self.fresh(f"{plain}_p" if _RESERVED_END.search(plain) else plain)
            self._spellings[name, variant] = spelling
            if spelling != name:
                self.originals[spelling] = name
        return self._spellings[name, variant]

    def claim(self, kind: str, name: str, channel: str = "", variant: object = None) -> str:
        """Return a spelling from which ROOT derives only names that are free, and take those."""
        for attempt in count():
            spelling = self(name, (variant, attempt) if attempt else variant)
            derived = [form.format(name=spelling, channel=channel) for form in _DERIVED[kind]]
            if self._taken.isdisjoint(derived):
                break
        self._taken.update(derived)
        return spelling

    def fresh(self, stem: str) -> str:
        """Return a name that is not in use yet."""
        name = unused_name([stem], self._taken)
        self._taken.add(name)
        return name
