import io
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import pytest
from PIL import Image

from meshlens.render import plot
from meshlens.render.results import view_of

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib warns when a layout collapses or an axis is empty


def plot_bytes(result, suffix):
    return plot.render(view_of(result, full=True), suffix)


def texts(svg):
    return [each.text or "" for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_every_command_has_a_figure(case):
    written = texts(plot_bytes(case, ".svg"))
    assert len(written) > 20 and not {"nan", "None"} & {word for text in written for word in text.split()}


def test_formats(made):
    assert Image.open(io.BytesIO(plot_bytes(made("book"), ".png"))).format == "PNG"
    assert plot_bytes(made("book"), ".pdf").startswith(b"%PDF")


def test_names_stay_text_whatever_the_users_matplotlib_settings(made, markup):
    view = replace(view_of(made("layout"), full=True), title=markup + " 模型\x1b\udcff")
    with matplotlib.rc_context({"text.usetex": True}):
        assert any(text.startswith(markup) for text in texts(plot.render(view, ".svg")))


def test_a_page_loads_neither_matplotlib_nor_jax():
    modules = "import sys; import meshlens.render.page.writer, meshlens.commands.sweep; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", modules], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "jax"} & set(loaded)
