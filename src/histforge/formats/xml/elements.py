"""The grammar of HistFactory XML, and elements that know where they stand."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar
from xml.parsers import expat

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.formats.numbers import LARGEST_NUMBER

Choice = TypeVar("Choice")


class _Rule(NamedTuple):
    attributes: str = ""
    children: str = ""
    has_text: bool = False


_LOCATION = "InputFile HistoPath HistoName"
_GRAMMAR = {
    "Combination": _Rule("OutputFilePrefix Mode", "Function Input Measurement"),
    "Function": _Rule("Name Expression Dependents"),
    "Input": _Rule(has_text=True),
    # ROOT builds the same model whatever the last four attributes say.
    "Measurement": _Rule(
        "Name Lumi LumiRelErr BinLow BinHigh Mode ExportOnly",
        "POI ParamSetting ConstraintTerm Asimov",
    ),
    "POI": _Rule(has_text=True),
    "ParamSetting": _Rule("Val Const", has_text=True),
    "ConstraintTerm": _Rule("Type RelativeUncertainty", has_text=True),
    "Asimov": _Rule("Name FixParams"),
    "Channel": _Rule(f"Name {_LOCATION}", "Data StatErrorConfig Sample"),
    "Data": _Rule(f"Name {_LOCATION}"),
    "StatErrorConfig": _Rule("RelErrorThreshold ConstraintType"),
    "Sample": _Rule(
        f"Name NormalizeByTheory {_LOCATION}",
        "StatError HistoSys OverallSys ShapeSys NormFactor ShapeFactor",
    ),
    "StatError": _Rule(f"Activate HistoFile {_LOCATION}"),
    "HistoSys": _Rule(
        "Name InputFile HistoFileLow HistoPathLow HistoNameLow "
        "HistoFileHigh HistoPathHigh HistoNameHigh"
    ),
    "OverallSys": _Rule("Name Low High"),
    "ShapeSys": _Rule(f"Name ConstraintType {_LOCATION}"),
    "NormFactor": _Rule("Name Val Low High Const"),
    "ShapeFactor": _Rule(f"Name Const {_LOCATION}"),
}


@dataclass(slots=True)
class Element:
    """An XML element that the grammar allows where it stands."""

    tag: str
    attributes: dict[str, str]
    file: str
    line: int
    children: list[Element] = field(default_factory=list)
    text: str = ""

    @property
    def name(self) -> str:
        return self.required("Name")

    def find_all(self, tag: str) -> list[Element]:
        return [child for child in self.children if child.tag == tag]

    def distinct(self, tag: str) -> list[Element]:
        """Return the children with a tag, and refuse two of one name."""
        seen = set()
        for child in self.find_all(tag):
            if child.name in seen:
                raise child.error(f"{child.name!r} appears twice", "Rename or remove one")
            seen.add(child.name)
        return self.find_all(tag)

    def single(self, tag: str) -> Element | None:
        """Return the child with a tag, if there is one, and refuse a second."""
        found = self.find_all(tag)
        if len(found) > 1:
            raise found[1].error(f"appears twice in one <{self.tag}>", "Remove one")
        return found[0] if found else None

    def required(self, key: str) -> str:
        if not self.attributes.get(key):
            raise self.error(f"the attribute {key} is missing or empty", "Give it")
        return self.attributes[key]

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self.attributes:
            return default
        return self.to_number(self.required(key), key)

    def to_number(self, text: str, what: str, *, is_bound: bool = False) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if math.isnan(value) or (abs(value) >= LARGEST_NUMBER and not is_bound):
            raise self.error(f"{what} is {text[:40]!r}", "Give a finite number, such as 1.05")
        return value

    def choice(self, key: str, choices: Mapping[str, Choice], default: str = "") -> Choice:
        text = (self.attributes.get(key, default) if default else self.required(key)).strip()
        by_lower_case = {name.lower(): value for name, value in choices.items()}
        if text.lower() not in by_lower_case:
            raise self.error(f"{key}={text[:40]!r} is not supported", suggest(text, choices))
        return by_lower_case[text.lower()]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, {"True": True, "False": False}, str(default))

    def error(self, cause: str, remedy: str) -> InputError:
        pointer = f"line {self.line}, <{self.tag}>"
        return InputError.of(cause, remedy, file=self.file, pointer=pointer)

    def warn(self, cause: str, remedy: str = "") -> None:
        warnings.warn(str(self.error(cause, remedy)), HistforgeWarning, stacklevel=2)


def parse_xml(content: bytes, file: str, root: str) -> Element:
    """Return the top element of a file. No DTD is loaded, and no entity is expanded."""
    parser = expat.ParserCreate()
    parser.buffer_text = True
    open_elements = [Element("", {}, file, 0)]

    def start(tag: str, attributes: dict[str, str]) -> None:
        parent = open_elements[-1]
        element = Element(tag, attributes, file, parser.CurrentLineNumber)
        _check(element, parent, root)
        parent.children.append(element)
        open_elements.append(element)

    def add_text(text: str) -> None:
        if _GRAMMAR[open_elements[-1].tag].has_text:
            open_elements[-1].text += text

    def refuse_entity(name: str, *_: object) -> None:
        cause, pointer = f"the entity {name!r} is not supported", f"line {parser.CurrentLineNumber}"
        raise InputError.of(cause, "Write its text in its place", file=file, pointer=pointer)

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = add_text
    parser.EntityDeclHandler = refuse_entity
    parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(content, True)
    except InputError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:
        remedy = "Give a complete XML file, in UTF-8 or in the encoding that it declares"
        raise InputError.of(f"not valid XML: {error}", remedy, file=file) from None
    return open_elements[0].children[0]


def _check(element: Element, parent: Element, root: str) -> None:
    if not parent.tag and element.tag != root:
        remedy = "Give the top-level file, which lists each channel's file in an <Input>"
        raise element.error(f"the file must hold a <{root}>", remedy)
    if parent.tag and element.tag not in (allowed := _GRAMMAR[parent.tag].children.split()):
        raise element.error(f"is not supported in <{parent.tag}>", suggest(element.tag, allowed))
    known = _GRAMMAR[element.tag].attributes.split()
    for key in element.attributes:
        if key not in known:
            raise element.error(f"the attribute {key} is not supported", suggest(key, known))
