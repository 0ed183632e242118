"""Runs what the manual tells its readers to run: the `sh` and `python` blocks of each page, in order."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    shell = [line for line in lines if line.startswith(("meshlens ", "python "))]
    script = "\n".join(blocks(page, "python"))
    return shell + ([f"python -c {shlex.quote(script)}"] if script else [])


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page(page, tmp_path):
    python = shlex.quote(sys.executable)
    aliases = f'python() {{ {python} "$@"; }}; meshlens() {{ python -m experiments.cli "$@"; }}; '
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_NUM")}
    for command in commands(page):
        run = subprocess.run(
            ["bash", "-c", aliases + command],
            cwd=tmp_path,
            env=environment | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, f"{command}\n{run.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
