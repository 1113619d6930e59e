"""The manual is true: its code runs, and its links, flags and reference are current."""

import os
import re
import runpy
import shutil
from pathlib import Path

import click
import pytest
from matplotlib import pyplot

from histforge.cli import main

ROOT = Path(__file__).parents[1]
TEXTS = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
PAGES = {path.name: re.findall(r"(?ms)^```python\n(.*?)^```", text) for path, text in TEXTS.items()}


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", TEXTS[path])


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [name for name, blocks in PAGES.items() if blocks])
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in PAGES[page]:
            exec(compile(block, page, "exec"), namespace)
    finally:
        pyplot.close("all")


def test_relative_links_lead_somewhere():
    dead = []
    for path in TEXTS:
        text = re.sub(r"`[^`]*`", "code", prose(path))
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
            file, _, anchor = link.partition("#")
            target = Path(os.path.normpath(path.parent / file)) if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{path.name}: {link}")
    assert not dead


def test_the_readme_links_every_page():
    readme = TEXTS[ROOT / "README.md"]
    assert not [path.name for path in [*TEXTS][1:] if f"(docs/{path.name})" not in readme]


def test_the_commands_and_flags_that_pages_show_exist():
    context = click.Context(main)
    shown = re.findall(r"(?m)(?:^|`|\| )histforge ([a-z][\w-]*)([^|`#\n]*)", commands_shown())
    assert len(shown) > 30
    for name, arguments in shown:
        command = main.get_command(context, name)
        assert command, name
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r" (--?[a-zA-Z][\w-]*)", arguments)) <= flags, (name, arguments)


def commands_shown():
    blocks = (re.findall(r"(?ms)^```(?:sh|bash)\n.*?^```", text) for text in TEXTS.values())
    spans = (re.findall(r"`histforge [^`]*`", prose(path)) for path in TEXTS)
    return "\n".join(part for parts in (*blocks, *spans) for part in parts)


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    is_current = script["page"]() == TEXTS[ROOT / "docs" / "api.md"]
    assert is_current, "run: python docs/make_api.py"
