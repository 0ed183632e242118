"""The page in headless Chromium."""

import json
from dataclasses import replace
from urllib.parse import urlencode

import pytest

import meshlens
from meshlens.render.blocks import Column, Note, Notes, Table, View, number
from meshlens.render.page.writer import render
from meshlens.render.results import view_of
from meshlens.roofline.units import show_bytes, show_flops, show_seconds

RANKING = "table[aria-label='Ranked layouts']"
REDRAWN = """[...document.querySelectorAll(".chart svg")]
  .every((svg) => svg.clientWidth === svg.closest(".chart").clientWidth)"""
# Pairs of chart labels that overlap, and labels that their chart cuts off.
CLASHES = """() => [...document.querySelectorAll(".chart svg")].flatMap((svg) => {
  const frame = svg.getBoundingClientRect();
  const labels = [...svg.querySelectorAll("text")].map((text) => [text.textContent, text.getBoundingClientRect()]);
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 4 && b.top < a.bottom - 4;
  return labels.flatMap(([text, box], at) => [
    ...(box.left < frame.left - 2 || box.right > frame.right + 2 ? [text] : []),
    ...labels.slice(0, at).filter(([, other]) => meet(box, other)).map(([name]) => `${name} | ${text}`),
  ]);
})"""


def page_html(result):
    return render(view_of(result, full=True))


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(offline=True).new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a document's page, and fails the test on a console message, an error, a dialog or a request."""
    path, complaints = tmp_path / "page.html", []
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(error),
        "dialog": lambda dialog: (complaints.append(dialog.message), dialog.dismiss()),
        "request": lambda request: request.url.startswith(path.as_uri()) or complaints.append(request.url),
    }

    def opened(shown, link=None, width=1300):
        """Takes a page or a result, and the choices in its address."""
        path.write_text(shown if isinstance(shown, str) else page_html(shown), encoding="utf-8")
        tab.goto("about:blank")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(path.as_uri() + (f"#{urlencode(link)}" if link else ""))
        tab.wait_for_selector("body[data-ready]")
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield opened
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not complaints


def column(page, name, table=RANKING):
    at = page.locator(f"{table} th").all_inner_texts().index(name) + 1
    return page.locator(f"{table} td:nth-child({at})").all_inner_texts()


def is_on_screen(page, locator):
    box, screen = locator.bounding_box(), page.viewport_size
    return 0 <= box["x"] <= screen["width"] - box["width"] and 0 <= box["y"] <= screen["height"] - box["height"]


def table_page(**table):
    blocks = [Table(title="Runs", **table)]
    return render(View(command="test", title="A table", subtitle="", answer=["Here it is."], blocks=blocks))


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def test_every_page_is_legible_wide_and_narrow(show, page):
    check_legible(show(page))


@pytest.mark.slow
@pytest.mark.parametrize("job", [{}, {"cluster": ["h100", "gb200"]}, {"model": "llama3-405b", "gpus": 2}], ids=str)
def test_serving_pages_are_legible_wide_and_narrow(show, job):
    check_legible(show(meshlens.serve(**job)))


def check_legible(page):
    assert page.locator(".chart svg").count() >= 2
    for width in (1300, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(REDRAWN)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(CLASHES) == []
    assert not {"undefined", "null", "NaN", "None", "nan"} & set(page.inner_text("body").split())


@pytest.fixture
def sweep(show, ran):
    """A sweep's own page, and its JSON."""
    printed, html = ran("sweep")
    return show(html), json.loads(printed)


def ranks(document, keep):
    return [str(report["rank"]) for report in document["reports"] if keep(report)]


def test_a_sweep_leads_with_its_recommendation_and_shows_the_reports_figures(sweep):
    page, document = sweep
    reports = document["reports"]
    assert page.locator("main h2").first.inner_text() == document["recommendation"][0]
    assert page.inner_text("#detail > h2").endswith(document["recommended"])
    assert column(page, "step") == [show_seconds(report["step_time_s"]) for report in reports]
    assert column(page, "memory") == [show_bytes(report["memory_bytes"]) for report in reports]
    assert "--only=cp=1,pp<=2" in page.inner_text(".subtitle")
    assert {"HBM", "NVLink", "scale-out"} <= set(card(page, "Roofline").locator("text").all_text_contents())
    turn = document["regimes"]["axes"]["tp"]["turns_at"]
    assert f"turns at tp={turn}" in card(page, "As tp grows").inner_text()
    assert "fsdp=32 (1,92" in card(page, "Regime map").inner_text()  # the book's 1,925 tokens, with no hovering


def test_sorting_goes_by_value_in_both_directions_and_returns_to_the_top(sweep):
    page, document = sweep
    sizes, scroll = {str(each["rank"]): each["memory_bytes"] for each in document["reports"]}, page.locator(".scroll")
    for descending in (False, True):
        scroll.first.evaluate("box => box.scrollTop = 200")
        page.locator(RANKING).get_by_role("button", name="memory").click()
        assert [sizes[rank] for rank in column(page, "#")] == sorted(sizes.values(), reverse=descending)
        assert scroll.first.evaluate("box => box.scrollTop") == 0


FILTERS = {
    "dp=2": lambda layout: layout["dp"] == 2,
    "dp": lambda layout: layout["dp"] > 1,  # and not fsdp
    "tp > 1, pp!=2": lambda layout: layout["tp"] > 1 and layout["pp"] != 2,
    "tp=1|4 gpus=32": lambda layout: layout["tp"] in (1, 4),
    "remat=none": lambda layout: layout["remat"] == "none",
}


def test_filters_narrow_the_table_and_its_charts(sweep):
    page, document = sweep
    ranking = card(page, "Ranked layouts")
    for typed, keep in FILTERS.items():
        ranking.get_by_label("Search").fill(typed)
        assert column(page, "#") == ranks(document, lambda report, keep=keep: keep(report["layout"])) != [], typed
    ranking.get_by_label("Search").fill("dp=2")
    bars = card(page, "Memory on a GPU").locator("text").all_text_contents()
    assert [text.split("#")[1].split()[0] for text in bars if "#" in text] == column(page, "#")
    ranking.get_by_label("Search").fill("no such layout")
    assert ranking.locator("output").inner_text().startswith("0 of")
    ranking.get_by_label("Search").fill("")
    ranking.get_by_label("bound").select_option("communication on tp")
    assert column(page, "#") == ranks(document, lambda report: report["bound_axis"] == "tp") != []


def test_the_address_holds_the_choice_the_order_and_the_filter(sweep):
    page, _ = sweep
    card(page, "Ranked layouts").get_by_label("Search").fill("tp>1")
    page.locator(RANKING).get_by_role("button", name="memory").click()
    page.locator(f"{RANKING} tbody tr").nth(2).click()
    before = column(page, "#"), page.inner_text("#detail > h2")
    page.click("#chosen")
    page.wait_for_selector("#chosen", state="hidden")
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert (column(page, "#"), page.inner_text("#detail > h2")) == before
    assert card(page, "Ranked layouts").get_by_label("Search").input_value() == "tp>1"


def test_a_link_pasted_into_an_open_tab_replaces_every_choice(sweep):
    page, document = sweep
    search, last = card(page, "Ranked layouts").get_by_label("Search"), document["reports"][-1]
    search.fill("tp=1")
    card(page, "Ranked layouts").get_by_label("bound").select_option("compute")
    page.locator(f"{RANKING} tbody tr").nth(1).click()
    link = {"layout": last["name"], "sort": "-#", "filter": "#>3"}
    page.goto(f"{page.url.partition('#')[0]}#{urlencode(link)}")
    page.get_by_role("heading", name=f"#{last['rank']} ").wait_for()
    assert card(page, "Command").locator("pre").inner_text() == last["command"]
    assert column(page, "#") == [str(rank) for rank in range(last["rank"], 3, -1)] and search.input_value() == "#>3"
    assert is_on_screen(page, page.locator("#detail > h2"))


@pytest.mark.parametrize("width", [1300, 390])
@pytest.mark.slow
def test_a_link_opens_with_its_layout_on_the_first_screen(show, ran, width):
    printed, html = ran("sweep")
    last = json.loads(printed)["reports"][-1]
    page = show(html, {"layout": last["name"]}, width)
    heading = page.locator("#detail > h2")
    assert heading.inner_text() == f"#{last['rank']} {last['name']}" and is_on_screen(page, heading)
    assert "not the page's first choice" in page.inner_text(".origin")
    row, box = (page.locator(name).first.bounding_box() for name in ("tr[aria-current=true]", ".scroll"))
    assert box["y"] < row["y"] < box["y"] + box["height"]


def test_a_link_to_what_the_page_lacks_says_so_and_shows_no_other_layout(show, ran):
    page = show(ran("sweep")[1], {"layout": "tp=3", "sort": "price", "is bound": "luck"})
    alert = page.get_by_role("alert")
    assert all(f"“{name}”" in alert.inner_text() for name in ("tp=3", "price", "luck")) and is_on_screen(page, alert)
    assert page.locator("pre").count() == 0
    page.locator(f"{RANKING} tbody tr").first.click()
    assert page.inner_text("#detail > h2").startswith("#1 ") and alert.count() == 0


RUNS = {
    "a": (8, 0.85, 0.45, 900e6, "yes", "fsdp=8 offload=both"),
    "b": (1024, 1.1, 0.451, 61.2e9, "yes, tight", "dp=128,tp=8"),
    "c": (80, 12, -0.3, 70e9, "no", "dp=80 offload=optimizer"),
}
CONDITIONS = {
    "mfu>45": "b",
    "MFU >= 45 %": "ab",
    "mfu<-20": "c",
    "gpus=8": "a",
    "gpus=1,024": "b",
    "gpus=1ki|80": "bc",
    "gpus=8,80": "ac",
    "1,024": "b",
    "step=1100ms": "b",
    "step < 900 ms": "a",
    "step<2": "ab",
    "peak_memory>1GB": "bc",
    "memory<65": "ab",
    "fits=yes": "ab",
    'fits="yes, tight"': "b",
    "fits!=no tp=1": "a",
    "offload=both": "a",
    "offload=optimizer+activations": "a",
    "dp": "bc",
}
REMARKS = {
    "speed>3": ("abc", "there is no “speed” here. Filter on run, gpus, step, mfu, peak_memory, fits"),
    "fits>3 gpus=8": ("a", "“fits>3” is ignored"),
    "step<5GB": ("abc", "“step<5gb” is ignored"),
    "gpus=>8": ("abc", "is ignored: give one of"),
    "constructor=1": ("abc", "there is no “constructor” here"),
    "fits=maybe": ("", "No row has fits=maybe"),
    "mfu>0.45": ("ab", "0.45 is read as 0.45%"),
    "step>500": ("", "500 is read as 500 s"),
    "zebra": ("", "No row matches"),
}


def test_whatever_a_table_shows_can_be_filtered_on_and_a_filter_that_is_not_understood_says_so(show):
    shows = ("{:,}".format, show_seconds, "{:.1%}".format, show_bytes)
    rows = [[name, *map(number, cells, shows), *cells[4:]] for name, cells in RUNS.items()]
    facts = [{"offload": value} for value in ("optimizer+activations", "none", "optimizer")]
    columns = ["run", "GPUs", "step", "MFU", "peak memory", "fits", "layout"]
    page = show(table_page(columns=columns, rows=rows, facts=facts, search_hint="Filter"))
    for typed, (kept, remark) in ({typed: (kept, "") for typed, kept in CONDITIONS.items()} | REMARKS).items():
        page.get_by_label("Search").fill(typed)
        said = page.locator(".remarks").text_content()
        assert ("".join(column(page, "run", "table")), remark in said) == (kept, True), (typed, said)
        assert remark or not said or "is read as" in said


@pytest.mark.slow
def test_the_figures_of_a_sweep_and_of_validate_can_be_filtered_on(sweep, show, ran):
    page, document = sweep
    card(page, "Ranked layouts").get_by_label("Search").fill("mfu>30 fits=yes")
    assert column(page, "#") == ranks(document, lambda report: report["mfu"] > 0.3005 and report["fit"] == "yes") != []
    page = show(ran("validate")[1])
    card(page, "Runs").get_by_label("Search").fill("gpus=8 tp>1")
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert sorted(column(page, "run", "table[aria-label=Runs]")) == ["second", "unmeasured"]


@pytest.mark.slow
def test_a_search_of_the_collectives_keeps_their_axis(show):
    result = meshlens.explain(layout="fsdp=8,tp=8,sp=true", compile=0)
    gathers = {
        cost.name for cost in result.report.collective_costs if (cost.kind, cost.axes) == ("all-gather", ("tp",))
    }
    page, table = show(result), "table[aria-label='Collectives in a step']"
    card(page, "Collectives in a step").get_by_label("Search").fill("tp all-gather")
    assert [text.strip() for text in column(page, "axes and kind", table)] == ["tp", *["all-gather"] * len(gathers)]
    assert set(column(page, "source", table)[1:]) == gathers != set()


def test_a_long_table_counts_its_rows_and_opens_to_show_them_all(show):
    page = show(table_page(columns=["run"], rows=[[f"run {index}"] for index in range(40)]))
    page.get_by_text("Scroll for all 40 rows").wait_for()
    assert page.inner_text("output") == "40 of 40 rows"
    page.get_by_role("button", name="Show all").click()
    assert page.locator(".scroll").evaluate("box => box.scrollHeight <= box.clientHeight + 1")


@pytest.mark.slow
def test_a_phone_has_the_step_time_in_view(show, ran):
    printed, html = ran("sweep")
    page = show(html, width=390)
    page.locator(".scroll").first.evaluate("box => box.scrollIntoView()")
    step_time = show_seconds(json.loads(printed)["reports"][0]["step_time_s"])
    cell = page.locator(f"{RANKING} tbody tr").first.get_by_text(step_time, exact=True)
    assert is_on_screen(page, cell) and page.locator(".scroll").first.evaluate("box => box.scrollLeft") == 0
    card(page, "Ranked layouts").get_by_text("Scroll for more columns").wait_for()


def test_only_figures_of_one_kind_are_sorted_and_never_as_text(show):
    rows = [["a", "10", number(2e9, show_flops), "3 days"], ["b", "9", number(5e6, show_bytes), "$4.5M"]]
    page = show(table_page(columns=["run", Column("size", right=True), "ours", Column("offer", right=True)], rows=rows))
    assert page.locator("th button").all_inner_texts() == ["run", "size"]
    page.get_by_role("button", name="size").click()
    assert column(page, "size", "table") == ["9", "10"]


@pytest.mark.slow
def test_a_comparison_of_plans_is_not_sorted_and_shows_both_curves(show, ran):
    page = show(ran("plan")[1], width=390)
    offers = page.locator(".scroll", has_text="Machines")
    assert offers.locator("th button").count() == 0 and offers.evaluate("box => box.scrollWidth <= box.clientWidth")
    curves = card(page, "How often to checkpoint").locator("path[fill=none][stroke-linejoin][d*=L]")
    under, over = curves.evaluate_all("paths => paths.map((path) => Number(path.getAttribute('stroke-width')))")
    assert under >= over + 4  # they coincide, and the first shows on either side of the second


def test_a_serving_point_is_chosen_by_its_speed_and_has_a_command(show):
    page, table = show(meshlens.serve(model="llama3-70b", weight_dtype="fp8")), "table[aria-label=Points]"
    card(page, "Points").get_by_label("Search").fill("tokens/s/user>=30")
    speeds = column(page, "Tokens/s/user", table)
    assert 30 <= float(speeds[0]) == min(map(float, speeds)) < 31
    layout, batch = column(page, "Layout", table)[0], column(page, "Batch", table)[0]
    page.locator(f"{table} tbody tr").first.click()
    command = f"meshlens serve --model=llama3-70b --weight_dtype=fp8 --gpus=8 --layout={layout} --batch={batch}"
    assert card(page, "Command").locator("pre").inner_text() == command
    card(page, "Speed per user against throughput per GPU").locator("path[stroke='#1b2430']").hover()
    assert f"{speeds[0]} tokens/s a user" in page.inner_text(".tip")


def test_choosing_a_layout_shows_its_command_collectives_and_mesh(sweep):
    page, document = sweep
    at, report = next((at, each) for at, each in enumerate(document["reports"]) if each["label"] == "fsdp=4,tp=8")
    page.locator(f"{RANKING} tbody tr").nth(at).click()
    assert page.inner_text("#detail > h2") == f"#{report['rank']} {report['name']}"
    assert card(page, "Command").locator("pre").inner_text() == report["command"]
    listed = card(page, "Collectives in a step").inner_text()
    assert all(each["name"] in listed for each in report["collectives"])
    assert page.locator(".group .verdict").all_inner_texts() == ["stays on NVLink", "crosses scale-out: 4 nodes"]


def test_a_bar_and_the_arrow_keys_choose_too(sweep):
    page, document = sweep
    card(page, "Where the step's time goes").locator("path[fill='#0072b2']").nth(2).click()
    assert page.inner_text("#detail > h2").startswith("#3 ")
    assert page.locator(f"{RANKING} tr[tabindex='0']").count() == 1
    page.locator(f"{RANKING} tr[tabindex='0']").focus()
    for key, rank in (("ArrowDown", 4), ("ArrowUp", 3), ("Home", 1), ("End", len(document["reports"]))):
        page.keyboard.press(key)
        assert page.inner_text("#detail > h2").startswith(f"#{rank} ")


def test_a_series_opens_on_its_best_point(show, ran):
    printed, html = ran("lists")
    best = max((each for each in json.loads(printed)["points"] if each["fits"]), key=lambda each: each["tokens_per_s"])
    assert show(html).inner_text("#detail > h2").startswith(f"cluster={best['cluster']}, gpus={best['gpus']}:")


def test_a_finding_is_drawn_with_its_source_line(show):
    findings = Notes(title="Findings", notes=[Note("replicated", "A table is whole on every GPU.", "model.py:7")])
    page = show(render(View(command="test", title="A step", subtitle="", answer=["It fits."], blocks=[findings])))
    assert "A table is whole on every GPU." in card(page, "Findings").inner_text()
    assert card(page, "Findings").locator("code").inner_text() == "model.py:7"


def test_a_plan_shows_its_layout_without_a_choice(show, made):
    plan = made("centuries")
    assert plan.to_dict()["layout_text"] in show(plan).inner_text("#detail > h2")


def test_names_stay_text(show, made, markup):
    model = replace(meshlens.load_model("llama3-8b"), name=markup)
    cluster = replace(meshlens.load_cluster("h100"), name="{{library}} \udcff")
    page = show(meshlens.sweep(model=model, cluster=cluster, layout=["fsdp=8", "tp=8"], compile=0))
    assert page.inner_text("h1").startswith(markup) and page.title().startswith(markup)
    assert "{{library}}" in page.inner_text("h1")
    assert page.locator("img").count() == 0

    page = show(made("file"))
    assert all(name in page.inner_text("body") for name in ("<u>$x$.hlo", "<i>model.py:3", "<img src=x onerror=alert>"))
    assert page.locator("img, u").count() == 0


@pytest.mark.slow
def test_500_layouts_take_under_5_mb():
    result = meshlens.sweep(model="mixtral-8x7b", gpus=2048, seq_len=16384, compile=0, top=500)
    assert len(result.reports) == 500 and len(page_html(result).encode()) < 5e6
