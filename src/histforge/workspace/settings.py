"""The settings that a measurement takes over from the other workspace of a combination."""

from __future__ import annotations

from typing import Any

Json = dict[str, Any]


def modifier_names(document: Json) -> set[str]:
    """Return the names of all modifiers of a pyhf workspace."""
    samples = (sample for channel in document["channels"] for sample in channel["samples"])
    return {modifier["name"] for sample in samples for modifier in sample["modifiers"]}


def with_settings_of(
    measurement: Json, own: Json, other: Json, used: set[str]
) -> tuple[Json, list[str]]:
    """Return a measurement that covers both workspaces, and the parameters on which they clash.

    It takes the settings of the other's measurement of its name, or else of the other's first.

    Args:
        own: The workspace that has the measurement. Its settings win a clash.
        used: The modifiers that the combination has.
    """
    config, name = measurement["config"], measurement["name"]
    partner = next((m for m in other["measurements"] if m["name"] == name), None)
    usual = own["measurements"][0]
    settings = {setting["name"]: setting for setting in config["parameters"]}
    own_names, other_names = modifier_names(own) & used, modifier_names(other) & used
    clashes = []
    for theirs in (partner or other["measurements"][0])["config"]["parameters"]:
        parameter = theirs["name"]
        # Where the first measurements agree, a further one departs from both on purpose.
        is_agreed = parameter in own_names and theirs in usual["config"]["parameters"]
        if parameter not in other_names or (is_agreed and not partner):
            continue
        ours = settings.get(parameter, {})
        if parameter == config["poi"]:  # Its range is one to search in, and it must stay free.
            if not theirs.get("fixed"):
                settings[parameter] = theirs | ours
        elif parameter not in own_names:
            settings[parameter] = theirs
        elif (united := _united(ours, theirs)) is not None:
            settings[parameter] = united
        elif partner or measurement is usual:
            clashes.append(parameter)
    return measurement | {"config": config | {"parameters": list(settings.values())}}, clashes


def _united(ours: Json, theirs: Json) -> Json | None:
    """Return one setting that says all that two say, or None if they contradict each other."""
    if any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys() - {"inits"}):
        return None
    held = [setting.get("inits") for setting in (ours, theirs) if setting.get("fixed")]
    if not held:
        return theirs | ours
    # A start is only a hint, except as the value of a fixed parameter.
    united = {key: value for key, value in (theirs | ours).items() if key != "inits"}
    return None if held[0] != held[-1] else united | ({"inits": held[0]} if held[0] else {})
