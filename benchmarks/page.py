"""The page in headless Chromium, with a million entities in 1,000 models: time to show, memory, and the daemon's cost.

The first tab finds the daemon with nothing worked out. A freeze is a task of the page's thread that lasts over 50 ms.
A tab's memory is its process's own, as the browser's task manager has it: without the libraries that all tabs share.
"""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tests.support.browser import open_browser

from ._harness import MB, figure, http_get, memory_of, ratio
from ._scale import Controller, Daemon, open_daemon

CHANGES_A_SECOND = 9000
TABS = 50
SECONDS_PER_VIEW = 3

RECORD = """
    window.freezes = [];
    new PerformanceObserver((list) => freezes.push(...list.getEntries().map((task) => task.duration)))
        .observe({type: "longtask"});
    new MutationObserver(() => {
        if (!document.querySelector(".tile")) return;
        window.shownAt ??= performance.now();
        if (!document.querySelector(".chip .unknown, .doubted")) window.ratedAt ??= performance.now();
    }).observe(document, {childList: true, subtree: true});
"""
VIEWS = {
    "the overview": "",
    "a model": "browse?scope=copy-10",
    "all units": "browse?kind=unit",
    "a search that finds most": "search?q=e",
    "changes": "changes",
}


def run(quick: bool) -> None:
    if not (chromium := shutil.which("chromium")):
        print("  skipped: chromium is not on PATH")
        return
    with (
        Controller(models=100 if quick else 1000, units_per_model=725) as controller,
        open_daemon(controller) as daemon,
    ):
        print(f"  {controller.details['entities']:,} entities", flush=True)
        daemon.ask("synced", 1)
        daemon.settle()
        with open_browser(chromium) as browser:
            open_overview(browser, daemon.url, "first tab").close()
            page = open_overview(browser, daemon.url, "next tab")
            controller.tell("change", 200, SECONDS_PER_VIEW * len(VIEWS))
            walk(page)
            own, resident = largest_renderer(browser)
            controller.read_json()
        ratio("the tab's own memory, against the limit", own / MB, 100, "MB", at_most=1)
        figure("the same with shared libraries", resident / MB, "MB")
        alone, watched = (cpu_under_change(controller, daemon, tabs, 4 if quick else 15) for tabs in (0, TABS))
        ratio(f"daemon's CPU at {CHANGES_A_SECOND:,} changes/s: {TABS} tabs, none", watched, alone, "cores")


def open_overview(browser: Any, url: str, label: str) -> Any:
    page = browser.new_page()
    page.set_default_timeout(300_000)
    page.add_init_script(RECORD)
    page.goto(url)
    page.wait_for_function("() => window.ratedAt")
    shown, rated = page.evaluate("[shownAt / 1000, ratedAt / 1000]")
    ratio(f"{label}: the overview shows, against the limit", shown, 1, "s", at_most=1)
    figure(f"{label}: every model has its colour", rated, "s")
    return page


def walk(page: Any) -> None:
    elements = 0
    for name, fragment in VIEWS.items():
        page.evaluate("fragment => location.hash = `#/${fragment}`", fragment)
        page.wait_for_timeout(SECONDS_PER_VIEW * 1000)
        page.wait_for_selector("main :is(.tile, tbody tr, .changes li)")
        figure(f"longest freeze in {name}", page.evaluate("Math.max(0, ...freezes.splice(0))"), "ms")
        elements = max(elements, page.evaluate("document.querySelectorAll('*').length"))
    figure("most elements in a view", elements)


def largest_renderer(browser: Any) -> tuple[int, int]:
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    sizes = [memory_of(each["id"]) for each in processes if each["type"] == "renderer"]
    return max((each["RssAnon"] + each["RssShmem"], each["VmRSS"]) for each in sizes)


def cpu_under_change(controller: Controller, daemon: Daemon, tabs: int, seconds: int) -> float:
    """Threads stand in for the tabs: each asks once a second for what the overview does."""

    def follow(number: int) -> None:
        time.sleep(number / tabs)
        while time.monotonic() < began + seconds:
            for view in ("pulse", "overview"):
                status, body = http_get(f"{daemon.url}/page/api/{view}")
                if status != 200 or b'"data":' not in body:
                    raise RuntimeError(f"{view} answered {status}: {body[:200]!r}")
            time.sleep(1)

    before, began = daemon.settle(), time.monotonic()
    controller.tell("change", CHANGES_A_SECOND, seconds)
    with ThreadPoolExecutor(TABS) as threads:
        list(threads.map(follow, range(tabs)))
    controller.read_json()
    return (daemon.settle().cpu - before.cpu) / seconds
