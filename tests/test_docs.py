"""Runs the examples of the README and docs.

A page's `python` blocks run in order, as one program with doctest prompts allowed. In a `console`
block each `$ ts-wire ...` line runs from the project's root and must print what follows it, where
`...` stands for any text. `sh` blocks hold commands that install, measure or wait for peers.
"""

import doctest
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


RUNNER = f"""
import doctest, json, sys
runner = doctest.DocTestRunner(optionflags={FLAGS}, verbose=False)
for _block in json.load(open(sys.argv[1])):
    if _block.startswith(">>>"):
        _test = doctest.DocTestParser().get_doctest(_block, {{}}, "example", None, 0)
        _test.globs = globals()
        if runner.run(_test, clear_globs=False).failed:
            sys.exit(1)
    else:
        exec(compile(_block, "example", "exec"), globals())
"""


@pages_with("python")
def test_python_examples(page, tmp_path):
    examples = tmp_path / "examples.json"
    examples.write_text(json.dumps(blocks(page, "python")))
    command = [sys.executable, "-c", RUNNER, examples]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@pages_with("console")
def test_console_examples(page):
    for block in blocks(page, "console"):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, expected = step.partition("\n")
            result = subprocess.run(
                ["bash", "-c", f'ts-wire() {{ "$PYTHON" -m ts_wire "$@"; }}; {command}'],
                cwd=ROOT,
                env=os.environ | {"PYTHON": sys.executable, "PYTHONUTF8": "1", "COLUMNS": "100"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                timeout=120,
            )
            assert doctest.OutputChecker().check_output(expected, result.stdout, FLAGS), (
                f"$ {command}\n{result.stdout}"
            )


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
    return anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(page, *link)] == []


def test_the_readme_shows_what_its_first_command_prints():
    readme = ROOT / "README.md"
    words = blocks(readme, "sh")[0].rpartition("/ts-wire ")[2].split()
    command = [sys.executable, "-m", "ts_wire", *words]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert doctest.OutputChecker().check_output(blocks(readme, "text")[0], result.stdout, FLAGS)
