"""A view as one HTML file that needs no network: its data, our scripts and Apache ECharts."""

import base64
import gzip
import html
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshlens.render.blocks import BARS_SHOWN, Answer, Block, Heading, Table, View, Words, in_rows, is_empty

HERE = Path(__file__).parent
LIBRARY = "vendor/echarts-6.1.0.min.js"
SCRIPTS = ("elements.js", "address.js", "filter.js", "charts.js", "tables.js", "page.js")


def render(view: View) -> str:
    """Returns the page's HTML."""
    # Layouts are much alike, so together they pack to a tenth.
    details = gzip.compress(_json(list(view.details)).encode(), compresslevel=5, mtime=0)
    below_the_top = [block for block in view.blocks if not (isinstance(block, Heading | Answer) or is_empty(block))]
    blocks = [replace(block, wide=len(row) == 1) for row in in_rows(below_the_top) for block in row]
    parts = {
        "title": html.escape(view.title.encode(errors="replace").decode()),
        "style": _read("page.css"),
        "view": _json(vars(replace(view, blocks=blocks, figure=(), details=())) | {"bars_shown": BARS_SHOWN}),
        "details": base64.b64encode(details).decode(),
        "library": _read(LIBRARY),
        "scripts": "\n".join(map(_read, SCRIPTS)),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _read("page.html"))


def _read(name: str) -> str:
    return (HERE / name).read_text(encoding="utf-8")


def _json(value: Any) -> str:
    """With no `<` in it, nothing that a user named can end the script element that holds it."""
    return json.dumps(value, default=_fields, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _fields(value: Any) -> Any:
    if isinstance(value, Words):
        return value.text
    kind = {"kind": type(value).__name__} if isinstance(value, Block) else {}
    return vars(value) | kind | ({"columns": value.headers} if isinstance(value, Table) else {})
