import contextlib
import time

import pytest
from playwright.sync_api import expect

import cachewatch
from cachewatch import juju
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.browser import Background, open_browser
from tests.support.daemon import Daemon
from tests.support.tools import find_tool, need_tool
from tests.support.waiting import PATIENCE


# Playwright keeps an asyncio loop running in this thread, so it must end before the tests of another module begin.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=20_000)
    # The whole browser also draws a toolbar for each test, in processes that cost more than the page does.
    program = find_tool("chromium-headless-shell") or need_tool("chromium", "apt-get install chromium-headless-shell")
    with open_browser(program) as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab. The test fails if a script raises, the content security policy is hit or a dialog opens."""
    problems = []

    def on_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    with contextlib.closing(browser.new_context()) as context:
        context.set_default_timeout(PATIENCE * 1000)
        tab = context.new_page()
        tab.on("console", on_message)
        tab.on("pageerror", problems.append)
        tab.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield tab
    assert not problems


@pytest.fixture(scope="session")
def demo():
    """One daemon with an hour of history and an incident 20 minutes ago, for the tests that only look."""
    with Daemon("--demo") as daemon:
        daemon.wait_ready()
        ready = time.time()
        # However long ago the daemon started.
        daemon.in_incident = lambda: f"{int(time.time() - ready) + 15 * 60}s"
        yield daemon


@pytest.fixture
def embed(background):
    """Serves sources from this process, which is quicker than a daemon. Gives the address."""

    def start(*sources, **options):
        cache = background.enter(cachewatch.open_cache(*sources, **options))
        return background.enter(open_server(cache, listen="127.0.0.1:0")).url

    return start


@pytest.fixture
def background():
    with Background() as running:
        yield running


@pytest.fixture
def fake(background):
    return background.enter(FakeJuju("3.6"))


@pytest.fixture
def shop(background, fake):
    model = background.call(fake.add_model, "shop")
    background.call(model.add_application, "web", units=2)
    return model


@pytest.fixture
def follow(fake, embed):
    """As `serve`, but from this process. Gives the address."""
    login = {"endpoints": fake.endpoints, "ca_cert": fake.ca_cert, "user": "admin", "password": fake.password}
    return lambda: embed(juju.Source("prod", **login))


@pytest.fixture
def serve(fake, tmp_path):
    """Starts a daemon that follows the fake controller. `top` and `source` are more lines of its config."""
    (tmp_path / "ca.pem").write_text(fake.ca_cert)
    (tmp_path / "password").write_text(fake.password)

    def start(*, top="", source="", **options):
        (tmp_path / "config.toml").write_text(f"""
            {top}
            [sources.prod]
            type = "juju"
            endpoints = ["{fake.endpoints[0]}"]
            ca_cert_file = "ca.pem"
            user = "admin"
            password_file = "password"
            {source}
        """)
        return daemons.enter_context(Daemon(tmp_path / "config.toml", **options))

    with contextlib.ExitStack() as daemons:
        yield start
