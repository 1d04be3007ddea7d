"""Headless Chromium, and the upstreams and proxy that tests of the page put behind it."""

import contextlib
import functools
import json
import threading

import attrs
import trio
from playwright.sync_api import expect, sync_playwright

from cachewatch import Kind, kubernetes
from tests.support.daemon import fetch

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;"
QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@attrs.frozen
class Task:
    state: str
    detail: object = None


TASK = Kind("task", Task)


@contextlib.contextmanager
def open_browser(executable):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET_FLAGS)
        with contextlib.closing(browser):
            yield browser


def view(url, name_of_view, **parameters):
    """What the daemon gives the page: the data, or else the error."""
    answer = fetch(url, f"/page/api/{name_of_view}", **parameters).json()
    return answer.get("data") or answer["error"]


def thing(kind, name, *, group="", namespace="shop", owner=None, labels=None, **parts):
    """A Kubernetes object."""
    metadata = {"name": name, "uid": f"uid-{name}", "labels": labels or {}}
    if namespace:
        metadata["namespace"] = namespace
    if owner:
        metadata["ownerReferences"] = [{"kind": owner[0], "name": owner[1], "uid": f"uid-{owner[1]}"}]
    return {"apiVersion": f"{group}v1", "kind": kind, "metadata": metadata, **parts}


def saved(directory, things):
    """A source of them, as kubectl would have saved them."""
    (path := directory / "saved.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": things}))
    return kubernetes.FileSource(path, lambda path: [path], name="k8s")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def link(page, name, section=None):
    area = region(page, section) if section else page
    return area.get_by_role("link", name=name, exact=True).first


def expect_live(page):
    expect(page.locator("#session .status")).to_have_text("Live")
    expect(page.locator(".banner, .doubted")).to_have_count(0)


class Background:
    """A Trio loop in a thread, since Playwright has its own loop in the test's."""

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=trio.run, args=(self._main, started), daemon=True)
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *exception):
        self.call(self._nursery.cancel_scope.cancel)
        self._thread.join()

    async def _main(self, started):
        async with trio.open_nursery() as self._nursery:
            self._token = trio.lowlevel.current_trio_token()
            started.set()
            await trio.sleep_forever()

    def call(self, function, *arguments, **options):
        return trio.from_thread.run_sync(functools.partial(function, *arguments, **options), trio_token=self._token)

    def run(self, function, *arguments):
        return trio.from_thread.run(function, *arguments, trio_token=self._token)

    def start(self, function):
        return self.run(self._nursery.start, function)

    def enter(self, manager):
        """Enter an `async with`, and stay in it until the loop ends."""

        async def hold(task_status):
            async with manager as value:
                task_status.started(value)
                await trio.sleep_forever()

        return self.start(hold)


class Proxy:
    """Serves a daemon under a path prefix, and can cut connections. Other paths get no answer."""

    def __init__(self, background, target, prefix="/ops/cache"):
        self._background = background
        self._port = int(target.rpartition(":")[2])
        self._prefix = f"GET {prefix}/".encode()
        self._scopes = set()
        self.is_open = True
        listeners = background.start(functools.partial(trio.serve_tcp, self._serve, 0, host="127.0.0.1"))
        self.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}{prefix}"

    def close(self):
        self._background.call(self._close)

    def _close(self):
        self.is_open = False
        for scope in self._scopes:
            scope.cancel()

    async def _serve(self, client):
        if not self.is_open:
            return
        async with await trio.open_tcp_stream("127.0.0.1", self._port) as server, trio.open_nursery() as nursery:
            self._scopes.add(nursery.cancel_scope)
            nursery.start_soon(self._copy, client, server, self._request, nursery.cancel_scope)
            nursery.start_soon(self._copy, server, client, bytes, nursery.cancel_scope)

    def _request(self, data):
        return b"GET /" + data.removeprefix(self._prefix) if data.startswith(self._prefix) else None

    async def _copy(self, source, target, change, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                if (data := change(data)) is None:
                    break
                await target.send_all(data)
        scope.cancel()
