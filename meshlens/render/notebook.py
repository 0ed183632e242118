"""Draws a view as plain HTML for a notebook's cell. It has no script, so it also shows in a saved notebook."""

import html

from .blocks import Fields, Table, Text, View
from .words import printable

# The colours are legible on light and on dark themes.
STYLES = {
    "strong": "font-weight:bold",
    "aside": "opacity:.7",
    "warning": "color:#c26a00",
    "good": "font-weight:bold;color:#009e73",
    "bad": "color:#d55e00",
}


def as_html(view: View) -> str:
    """Returns the view's text and tables as HTML."""
    return f"<div>{''.join(map(_block, view.running_text()))}</div>"


def _element(tag: str, text: str, style: str = "") -> str:
    return f'<{tag} style="{style}">{html.escape(printable(text))}</{tag}>'


def _block(block: Text | Fields | Table) -> str:
    title = _element("p", block.title, "font-weight:bold;margin:0") if block.title else ""
    if isinstance(block, Table):
        body = _table(block)
    elif isinstance(block, Fields):
        body = _fields(block)
    elif block.tone == "code":
        body = _element("pre", "\n".join(block.lines))
    else:
        body = "".join(
            _element("p", block.bullet + line, f"margin:0;{STYLES.get(block.tone, '')}") for line in block.lines
        )
    return f'<div style="margin-top:{0 if block.attached else 1}em">{title}{body}</div>'


def _table(block: Table) -> str:
    columns, rows = block.shortened()
    styles = [
        f"text-align:{'right' if column.right else 'left'};white-space:{'normal' if column.wraps else 'pre'}"
        for column in columns
    ]
    lines = [
        "<tr>",
        *(_element("th", column.name, style) for column, style in zip(columns, styles, strict=True)),
        "</tr>",
    ]
    for at, row in enumerate(rows):
        cells = "".join(_element("td", cell, style) for cell, style in zip(row, styles, strict=False))
        lines.append(f'<tr style="{STYLES.get(block.tones.get(at, "plain"), "")}">{cells}</tr>')
    return f"<table>{''.join(lines)}</table>"


def _fields(block: Fields) -> str:
    rows = (
        f"<tr>{_element('th', label, 'text-align:left')}{_element('td', value, 'text-align:left')}</tr>"
        for label, value in block.values.items()
        if value
    )
    return f"<table>{''.join(rows)}</table>"
