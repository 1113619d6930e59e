"""The text of a card to a `Card`: the header, then one statement to a line."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase

from histforge.errors import InputError, suggest
from histforge.formats.datacard.card import (
    LOG_KINDS,
    SHAPE_KINDS,
    Card,
    Column,
    Declaration,
    Faults,
    Function,
    Line,
    McStats,
    Nuisance,
    Place,
    number,
    parameter_name,
    parse_entry,
)
from histforge.formats.datacard.edits import apply_edit
from histforge.formats.datacard.header import Header
from histforge.spec import Gaussian, Parameter

_UNSUPPORTED = {
    "discrete": ("a choice among parametric functions", "Only histograms and counts can be fitted"),
    "constr": ("a penalty on a formula", "Constrain a parameter with a param line"),
    "gmM": ("a factor with a Gamma constraint", "Use gmN or lnN"),
    "trG": ("a truncated Gaussian", "Use lnN, or a rateParam with a param line"),
    "unif": ("a linear effect with a flat prior", "Use lnU, or a rateParam with a range"),
    "dFD": ("a double Fermi-Dirac constraint", "Use lnU or lnN"),
    "dFD2": ("a double Fermi-Dirac constraint", "Use lnU or lnN"),
    "shapeL": ("linear morphing, which Combine has withdrawn", "Use shape"),
}
_RULE = re.compile(r"--|[-=_*~+]*$")
_ENTRY = re.compile(r"[-\d./]+")
# Spaces that people type inside a range or a list of arguments.
_LOOSE = re.compile(r"(?<=[\[,]) | (?=[\],])")


def parse_card(content: bytes, file: str, with_edits: bool = True) -> Card:
    """Return a card with its edits applied, or raise the faults of all its lines."""
    lines = _lines(content, file)
    header = Header(lines, file, (*_STATEMENTS, *_UNSUPPORTED))
    card, faults = header.card(), Faults()
    kinds: dict[str, set[str]] = {}
    counted, card.content = 0, content
    for place, words in lines:
        with faults.at(place):
            name, kind = _name_and_kind(place, words)
            _STATEMENTS[kind](card, place, name, kind, words[2:])
            counted += kind in (*LOG_KINDS, *SHAPE_KINDS, "gmN", "param")
            if kind == "edit" and with_edits:
                apply_edit(card, place, words[2:])
            kinds.setdefault(name, set()).add(kind)
            if kind in ("lnN", "shape") and kinds[name] >= {"lnN", "shape"}:
                remedy = "Join the two lines into one of the type shape?"
                raise InputError.of(f"{name!r} is both an lnN and a shape", remedy)
    faults.raise_any()
    if not card.edits:
        header.check_count("kmax", counted, "nuisance lines")
    _order_definitions(card)
    return card


def _order_definitions(card: Card) -> None:
    """Put the line that Combine uses before any other that defines the same name."""
    places = dict.fromkeys(place for uses in card.rate_params.values() for _, place in uses)
    rank = {place: index for index, place in enumerate(places)}
    card.declarations.sort(key=lambda line: rank.get(line.place, -1))
    card.functions.sort(key=lambda line: rank[line.place])


def _lines(content: bytes, file: str) -> Iterator[Line]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        place = Place(file, content.count(b"\n", 0, error.start) + 1)
        raise place.error("this is not UTF-8 text", "Save the card as UTF-8") from None
    for index, line in enumerate(io.StringIO(text, newline=None), 1):
        line = line.partition("#")[0].strip()
        place, words = Place(file, index), line.split()
        if not "".join(words).isprintable():
            hidden = next(c for c in "".join(words) if not c.isprintable())
            raise place.error(f"this line has the invisible character {hidden!r}", "Remove it")
        if not _RULE.match(line):
            yield Line(place, words)


def _name_and_kind(place: Place, words: list[str]) -> tuple[str, str]:
    name, kind = words[0], words[1] if len(words) > 1 else ""
    if kind in _UNSUPPORTED:
        meaning, remedy = _UNSUPPORTED[kind]
        raise InputError.of(f"the type {kind}, {meaning}, is not supported", remedy)
    if kind not in _STATEMENTS:
        if name in ("shapes", "bin", "observation", "process", "rate", "imax", "jmax", "kmax"):
            raise InputError.of(f"this {name} line is below the rate line", "Move it above")
        if not kind:
            raise InputError.of(f"{name[:40]!r} has no type", "Add one, or start the line with #")
        raise InputError.of(f"{kind[:40]!r} is not a type of line", suggest(kind, _STATEMENTS))
    if name.endswith("[nofloat]"):
        place.warn("[nofloat] is not applied: the parameter floats in fits to toys too")
        name = name.removesuffix("[nofloat]")
    return name if kind in ("autoMCStats", "group") else parameter_name(name), kind


def _nuisance(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    sideband = 0.0
    if kind == "gmN" and words:
        sideband, words = number(words[0], "the N of gmN"), words[1:]
        if sideband < 0 or not sideband.is_integer():
            remedy = "Write: NAME gmN N, then a weight for each column"
            raise InputError.of(f"gmN has {sideband:g} for its count of events", remedy)
    size = len(card.rates)
    if len(words) < size:
        cause = f"{name!r} has {len(words)} entries for the {size} columns"
        raise InputError.of(cause, "Give one for each, with - for no effect")
    # Words after the last column are a comment, even without #.
    if words[size:] and all(map(_ENTRY.fullmatch, words[size:])):
        cause = f"{name!r} has {len(words)} entries, of which only the first {size} have a column"
        place.warn(cause, "Check that they line up")
    parsed = {word: parse_entry(word, name, kind) for word in dict.fromkeys(words[:size])}
    pairs = zip(card.rates, words, strict=False)
    entries = {column: entry for column, word in pairs if (entry := parsed[word])}
    card.nuisances.append(
        Nuisance(place=place, name=name, kind=kind, entries=entries, sideband=sideband)
    )


def _param(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    words = _tightened(words)
    if len(words) < 2:
        raise _usage("NAME param MEAN SIGMA [LOW,HIGH]")
    mean = number(words[0], "the mean")
    if two_sided := re.fullmatch(r"-([^/]+)/\+([^/]+)", words[1]):
        below, above = (number(side, "a width") for side in two_sided.groups())
    elif "/" in words[1]:
        raise _usage("NAME param MEAN -BELOW/+ABOVE [LOW,HIGH]")
    else:
        below = above = number(words[1], "the width")
    if min(below, above) <= 0:
        raise InputError.of(f"the width of {name!r} is not positive", "Give one above 0")
    if len(words) > 2 and ("[" in words[2] or "]" in words[2] or _ENTRY.fullmatch(words[2])):
        parameter = _ranged(place, name, mean, words[2])
    else:
        parameter = Parameter(name, mean, mean - 4 * below, mean + 4 * above)
    constraint = Gaussian(mean, above, None if below == above else below)
    card.declarations.append(
        Declaration(place=place, kind=kind, parameter=parameter, constraint=constraint)
    )


def _ext_arg(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    words = _tightened(words)
    if words and ":" in words[0].replace("::", ""):
        cause = f"{name!r} is imported from a RooWorkspace, which is not supported"
        raise InputError.of(cause, "Write its value or its formula in the card")
    if len(words) not in (1, 2):
        raise _usage("NAME extArg VALUE [LOW,HIGH]")
    start = number(words[0], f"the value of {name!r}")
    if words[1:] == ["[const]"]:
        parameter = Parameter(name, start, fixed=True)
    else:
        parameter = _ranged(place, name, start, words[1]) if words[1:] else Parameter(name, start)
    card.declarations.append(Declaration(place=place, kind=kind, parameter=parameter))


def _rate_param(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    if len(words) < 3:
        raise _usage("NAME rateParam CHANNEL PROCESS VALUE [LOW,HIGH], or FORMULA ARGUMENTS")
    channel, process, rest = words[0], words[1], _tightened(words[2:])
    if len(rest) == 1 or (len(rest) == 2 and rest[1].startswith("[")):
        _ext_arg(card, place, name, kind, rest)
    else:
        arguments = {
            word: parameter_name(argument)
            for index, argument in enumerate(rest[-1].split(","))
            for word in (f"@{index}", f"x[{index}]", argument)
        }
        text = " ".join(rest[:-1])
        card.functions.append(Function(place=place, name=name, text=text, arguments=arguments))
    globs = "*" in channel + process
    channels = _globbed(channel, card.observations, "channel", globs)
    processes = _globbed(process, dict.fromkeys(c.process for c in card.rates), "process", globs)
    pairs = [Column(channel, process) for process in processes for channel in channels]
    columns = [column for column in pairs if column in card.rates]
    if not columns:
        place.warn(f"{name!r} scales nothing: no column has both this channel and this process")
    if twice := [column for column in columns if name in dict(card.rate_params.get(column, ()))]:
        cause = f"{name!r} already scales {twice[0]}, and now does so twice, as in Combine"
        place.warn(cause, "Remove one line unless its square is meant")
    for column in pairs:
        card.rate_params.setdefault(column, []).append((name, place))


def _flat_param(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    card.flat[name] = place


def _group(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    if not words or words[0] not in ("=", "+="):
        raise _usage("NAME group = MEMBERS, or += MEMBERS")
    if words[0] == "=" and name in card.groups:
        raise InputError.of(f"the group {name!r} is already defined", "Add to it with +=")
    if words[0] == "+=" and name not in card.groups:
        raise InputError.of(f"the group {name!r} is not defined yet", "Start it with =")
    card.groups.setdefault(name, {}).update(dict.fromkeys(map(parameter_name, words[1:]), place))


def _auto_mc_stats(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    options = words[1:] + ["0", "1"][len(words[1:]) :]
    if not words or not re.fullmatch("[01] [12]", " ".join(options)):
        raise _usage("CHANNEL autoMCStats THRESHOLD [0 or 1 to count the signal] [mode 1 or 2]")
    line = McStats(place, number(words[0], "the threshold"), options[0] == "1", options[1] == "2")
    channels = _globbed(name, card.observations, "channel", "*" in name)
    card.mc_stats.update(dict.fromkeys(channels, line))


def _edit(card: Card, place: Place, name: str, kind: str, words: list[str]) -> None:
    card.edits.append(Line(place, words))


def _tightened(words: list[str]) -> list[str]:
    return _LOOSE.sub("", " ".join(words)).split()


def _ranged(place: Place, name: str, start: float, word: str) -> Parameter:
    ends = re.fullmatch(r"\[([^,]+),([^,]+)\]", word)
    if not ends:
        raise InputError.of(f"{word[:40]!r} is not a range", "Write [LOW,HIGH]")
    infinite = {"-inf": -math.inf, "inf": math.inf, "+inf": math.inf}
    low, high = (infinite.get(end.lower()) or number(end, "a bound") for end in ends.groups())
    if low > high or low == math.inf or high == -math.inf:
        raise InputError.of(f"the range {word} is empty", "Write [LOW,HIGH]")
    if not low <= start <= high:
        place.warn(f"{name!r} starts at the edge of {word}, since {start:g} is outside it")
    return Parameter(name, min(max(start, low), high), low, high, fixed=low == high)


def _globbed(pattern: str, names: Collection[str], meaning: str, globs: bool) -> list[str]:
    """Return the names that a word selects. Combine expands ? and [] only on a line with a *."""
    found = (
        [pattern] if pattern in names else [n for n in names if globs and fnmatchcase(n, pattern)]
    )
    if not found:
        raise InputError.of(f"no {meaning} matches {pattern!r}", suggest(pattern, names))
    return found


def _usage(form: str) -> InputError:
    return InputError.of("this line does not have the form of its type", f"Write: {form}")


_STATEMENTS: dict[str, Callable[[Card, Place, str, str, list[str]], None]] = {
    **dict.fromkeys((*LOG_KINDS, "gmN"), _nuisance),
    "param": _param,
    "rateParam": _rate_param,
    "extArg": _ext_arg,
    "flatParam": _flat_param,
    "group": _group,
    "autoMCStats": _auto_mc_stats,
    "edit": _edit,
    **dict.fromkeys(SHAPE_KINDS, _nuisance),
}
