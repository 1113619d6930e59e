"""Write docs/api.md from the public names and their docstrings: python docs/make_api.py."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import histforge as hf
from histforge.result import Result

PAGE = Path(__file__).with_name("api.md")
# The first prefix that fits a name's module decides its section.
SECTIONS = {
    "Workspaces": ("histforge.workspace", "histforge.formats"),
    "Models": ("histforge.model", "histforge.spec"),
    "Statistics": ("histforge.inference",),
    "Scans": ("histforge.scanning",),
    "Plots": ("histforge.plot",),
    "Errors and citations": ("histforge",),
}
INTRODUCTION = """\
# API reference

Every name is an attribute of `histforge`. `python docs/make_api.py` writes this page from the
docstrings; `help()` also shows the types.

Results are frozen. `print(result)` shows a table with the notes, `table()` returns its cells, and
`to_dict()` gives the JSON form.
"""
_OF_EVERY_RESULT = ("table", "to_dict")


def signature(function: Any) -> str:
    """Return a call's parameters with their defaults, and without types or `self`."""
    parameters = [
        each.replace(annotation=each.empty, default=_rounded(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def _rounded(value: Any) -> Any:
    # The last digits of a computed default depend on the machine.
    if isinstance(value, tuple):
        return tuple(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def prose(value: Any) -> str:
    """Return a Google-style docstring as Markdown."""
    text = re.sub(r"\n {8,}", " ", inspect.getdoc(value) or "")
    text = re.sub(r"(?m)^ {4}([\w*, ]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^Args:\n", "", text)


def members(kind: type) -> Iterator[str]:
    """Yield a line for each documented method and property that a class itself defines."""
    for name, value in vars(kind).items():
        member = getattr(kind, name, None)
        if name.startswith("_") or (issubclass(kind, Result) and name in _OF_EVERY_RESULT):
            continue
        if isinstance(value, property | cached_property):
            call = name
        elif inspect.isroutine(member):
            call = name + signature(member)
        else:
            continue
        # An override without a docstring is described with its base class.
        if getattr(value, "__doc__", None):
            text = re.sub(r"\n+(?=- )", "\n  ", prose(member))
            yield f"- `{call}`: " + re.sub(r"\n+(?![\n ])", " ", text)


def entry(name: str, value: Any) -> Iterator[str]:
    """Yield the paragraphs for one public name."""
    yield f"### class {name}" if inspect.isclass(value) else f"### {name}"
    if not inspect.isclass(value) or "Args:" in (value.__doc__ or ""):
        yield f"`{name}{signature(value)}`"
    for base in getattr(value, "__bases__", ()):
        if base.__name__ in hf.__all__:
            yield f"Derives from [{base.__name__}](#class-{base.__name__.lower()})."
    yield prose(value)
    if dataclasses.is_dataclass(value):
        fields = [each.name for each in dataclasses.fields(value) if each.name[0] != "_"]
        yield "Fields: " + ", ".join(f"`{field}`" for field in fields) + "."
    if inspect.isclass(value) and (lines := list(members(value))):
        yield "Methods and properties:\n" + "\n".join(lines)


def page() -> str:
    """Return the whole reference."""
    public = {name: getattr(hf, name) for name in hf.__all__ if name != "plot"}
    public |= {f"plot.{name}": getattr(hf.plot, name) for name in hf.plot.__all__}
    paragraphs = [INTRODUCTION.rstrip()]
    for title, modules in SECTIONS.items():
        names = [name for name, value in public.items() if value.__module__.startswith(modules)]
        paragraphs.append(f"## {title}")
        for name in sorted(names, key=lambda name: (name[0].isupper(), name)):
            paragraphs += entry(name, public.pop(name))
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
