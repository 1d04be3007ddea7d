"""The page in headless Chromium, with 100,000 changing units: time to load, freezes, memory and size of the DOM.

The units are in 1,000 models, and then in one. A freeze is a task of the page's thread that lasts over 50 ms. Loading
is compared with a script that only fetches the same snapshot and parses each line.
"""

import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.browser import open_browser

from ._harness import MB, Child, fake_controller, figure, free_port, ratio, wait_until_ready
from .juju_sync import write_config

CHANGES_A_SECOND = 200
SECONDS_PER_VIEW = 3

RECORD_FREEZES = """
    window.freezes = [];
    new PerformanceObserver((list) => freezes.push(...list.getEntries().map((task) => task.duration)))
        .observe({type: "longtask"});
"""
ONLY_PARSE = """async () => {
    const reader = (await fetch("v1/watch")).body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
        const lines = (rest + (await reader.read()).value).split("\\n");
        rest = lines.pop();
        if (lines.some((line) => JSON.parse(line).type === "synced")) return reader.cancel();
    }
}"""


def run(quick: bool) -> None:
    if not (chromium := shutil.which("chromium")):
        print("  skipped: chromium is not on PATH")
        return
    units = 5_000 if quick else 100_000
    for models in (units // 100, 1):
        fleet = ("--models", models, "--units", units, "--change-rate", CHANGES_A_SECOND)
        with fake_controller(*fleet) as controller, tempfile.TemporaryDirectory() as directory:
            print(f"  {controller['entities']:,} entities, models: {models:,}", flush=True)
            address = f"127.0.0.1:{free_port()}"
            config = write_config(Path(directory), controller, address, status=False)
            serve = [sys.executable, "-m", "cachewatch", "serve", config, "--log-level", "warning"]
            with Child(serve) as daemon, open_browser(chromium) as browser:
                wait_until_ready(f"http://{address}", daemon)
                measure(browser, f"http://{address}", list(controller["models"].values())[-1])


def measure(browser: Any, url: str, model: str) -> None:
    page = browser.new_page()
    page.goto(f"{url}/livez")
    began = time.perf_counter()
    page.evaluate(ONLY_PARSE)
    parsing = time.perf_counter() - began
    page.close()

    page = browser.new_page()
    page.set_default_timeout(300_000)
    page.add_init_script(RECORD_FREEZES)
    began = time.perf_counter()
    page.goto(url)
    page.wait_for_selector(".tile")
    ratio("load, against parsing alone", time.perf_counter() - began, parsing, "s")
    figure("longest freeze while loading", longest_freeze(page), "ms")

    views = {
        "overview": "",
        "a model": f"browse?scope={model}",
        "all units": "browse?kind=unit",
        "a search that finds most": "search?q=e",
        "changes": "changes",
    }
    elements = 0
    for name, fragment in views.items():
        page.evaluate("fragment => location.hash = `#/${fragment}`", fragment)
        page.wait_for_timeout(SECONDS_PER_VIEW * 1000)
        figure(f"longest freeze in {name}", longest_freeze(page), "ms")
        elements = max(elements, page.evaluate("document.querySelectorAll('*').length"))
    if (state := page.inner_text("#session")) != "Live":
        raise RuntimeError(f"the page did not keep up: it says {state!r}")
    figure("most elements in a view", elements)
    figure("resident memory of the tab's process", largest_renderer(browser) / MB, "MB")


def largest_renderer(browser: Any) -> int:
    """The size of the JavaScript heap would leave out decoded text, which is most of what the page holds."""
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    sizes = [Path(f"/proc/{each['id']}/statm").read_text().split() for each in processes if each["type"] == "renderer"]
    return max(int(pages[1]) for pages in sizes) * resource.getpagesize()


def longest_freeze(page: Any) -> float:
    return page.evaluate("Math.max(0, ...freezes.splice(0))")
