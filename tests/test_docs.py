"""Runs what the manual tells its readers to run: the `sh` and `python` blocks of each page, in order.

A `text` block right after one of those is a part of what it prints, in which `...` stands for any text.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def examples(page):
    """Each command line, with the outputs that the page shows for it. A page's Python is one script."""
    found, script, printed = [], "", []
    for language, code, output in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            script, printed = script + code, [*printed, output]
            continue
        lines = [line for line in code.replace("\\\n", "").splitlines() if line.startswith(("meshlens ", "python "))]
        found += [(" && ".join(lines), [output])] * bool(lines)
    return found + [(f"python -c {shlex.quote(script)}", printed)] * bool(script)


def shows(expected, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(f"...{expected.strip()}...", printed, flags)


def run(command, folder):
    python = shlex.quote(sys.executable)
    aliases = f'python() {{ {python} "$@"; }}; meshlens() {{ python -m meshlens.cli "$@"; }}; '
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_NUM")}
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    command = ["bash", "-c", aliases + command]
    return subprocess.run(
        command, cwd=folder, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_print_what_it_shows(page, tmp_path):
    for command, outputs in examples(page):
        ran = run(command, tmp_path)
        assert ran.returncode == 0, f"{command}\n{ran.stderr}"
        for expected in outputs:
            assert shows(expected, ran.stdout), f"{command}\nThe page shows:\n{expected}\nIt prints:\n{ran.stdout}"


def test_a_wrong_figure_is_noticed():
    assert shows("step ... 6.68 s", "A step   takes 6.68 s.") and not shows("step ... 6.68 s", "A step takes 6.86 s.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
