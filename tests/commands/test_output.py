import csv
import io
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from meshlens.render.files import csv_text, json_text, jsonable
from meshlens.render.terminal import Prose, console_for, lines, plain, table

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


def printed(parts):
    return "".join(f"{line}\n" for line in lines(parts, console_for(io.StringIO())))


@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=3))
def test_json_reads_back_as_it_was(document):
    assert json.loads(json_text(jsonable(document))) == document


def test_json_has_null_for_what_is_not_a_number():
    document = {"rows": [{"watts": math.nan, "days": (np.inf, np.int64(3), np.float32(0.5), np.True_)}]}
    assert json.loads(json_text(jsonable(document))) == {"rows": [{"watts": None, "days": [None, 3, 0.5, True]}]}


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t=1", "\r=1", ["=a", "b"]])
def test_a_cell_is_never_a_formula(name):
    [row] = csv.DictReader(io.StringIO(csv_text(jsonable([{"name": name, "error": -0.25}]), ())))
    assert row["name"][0] in "'\ufffd" and row["error"] == "-0.25"


def test_csv_has_the_columns_of_every_row_and_a_header_with_none():
    assert csv_text(jsonable([{"a": True}, {"b": 'x,"y"', "a": math.nan}]), ()) == 'a,b\ntrue,\n,"x,""y"""\n'
    assert csv_text([], ("kind", "axes")) == "kind,axes\n"


def test_colour_only_where_it_is_wanted(monkeypatch):
    parts = [plain("winner", "bold green")]
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert printed(parts) == "winner\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in printed(parts)
    monkeypatch.setenv("NO_COLOR", "1")
    assert printed(parts) == "winner\n"


def test_a_narrow_terminal_puts_the_wrapping_column_under_its_row():
    rows = [["fsdp=64,tp=8", "none zero_bubble", "5.2 s"], ["dp=2"]]
    shown = {}
    for width in (40, 24, 18):
        console = Console(file=io.StringIO(), width=width)
        console.print(table("", ["<mesh", "settings", ">step"], rows))
        shown[width] = [" ".join(line.split()) for line in console.file.getvalue().splitlines()[2:]]
    assert shown[40] == ["fsdp=64,tp=8 none zero_bubble 5.2 s", "dp=2"]
    assert shown[24] == ["fsdp=64,tp=8 5.2 s", "none zero_bubble", "dp=2"]
    assert shown[18][0] == "fsdp=64,tp=8 5.2 s"


def test_prose_keeps_figures_and_settings_whole():
    console = Console(file=io.StringIO(), width=24)
    console.print(Prose("It needs all of 77.4 GB with fsdp=128,microbatch=1,remat=full", bullet="- "))
    shown = ["- It needs all of", "  77.4 GB with fsdp=128,", "  microbatch=1,", "  remat=full"]
    assert console.file.getvalue().splitlines() == shown
