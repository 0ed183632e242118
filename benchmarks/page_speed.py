"""The size of a page with 500 layouts, and how soon headless Chromium has drawn it.

python -m benchmarks.page_speed
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

import meshlens
from meshlens.render.page.writer import render
from meshlens.render.results import view_of

# A mixture has the most collectives to show.
SWEEP = {"model": "mixtral-8x7b", "gpus": 2048, "seq_len": 16384, "compile": 0}
REPEATS = 5
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"


def open_page(browser: Browser, path: Path) -> tuple[float, float, float]:
    """Seconds until the page is painted, the whole browser's CPU seconds in that time, and those to choose a layout."""
    page, tools = browser.new_page(offline=True), browser.new_browser_cdp_session()

    def busy_s() -> float:
        return sum(process["cpuTime"] for process in tools.send("SystemInfo.getProcessInfo")["processInfo"])

    page.evaluate(PAINTED)
    time.sleep(2)  # for the last page's processes to end
    start_s = busy_s()
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    wall_s, ready_s = page.evaluate(PAINTED), busy_s()
    page.locator("tr[tabindex]").last.dispatch_event("click")
    page.evaluate(PAINTED)
    choice_s = busy_s() - ready_s
    page.close()
    return wall_s, ready_s - start_s, choice_s


def main(folder: Path) -> None:
    chromium = shutil.which("chromium") or sys.exit("This benchmark needs Chromium on PATH.")
    path = folder / "page.html"
    ready = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        for layouts in (50, 500):
            result = meshlens.sweep(**SWEEP, top=layouts)
            start = time.process_time()
            size = path.write_bytes(render(view_of(result, full=True)).encode())
            written_s = time.process_time() - start
            runs = [open_page(browser, path) for _ in range(REPEATS)]
            wall_s, ready[layouts], choice_s = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{layouts:>3} layouts: {size / 1e6:.2f} MB, written in {written_s:.2f} s, "
                f"ready in {wall_s:.2f} s ({ready[layouts]:.2f} s of CPU), a choice in {choice_s:.2f} s of CPU"
            )
    print(f"ten times the layouts: {ready[max(ready)] / ready[min(ready)]:.1f} times the CPU time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
