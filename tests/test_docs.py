"""The examples of the general pages run, and links lead somewhere. Other pages are tested with their subjects."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from cachewatch.testing import FakeJuju
from tests.support.daemon import Daemon
from tests.support.docs import examples
from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def output_of(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
async def controller(tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))
    async with FakeJuju(name="prod") as fake:
        model = fake.add_model("shop")
        model.add_application("checkout", units=2)
        model.fail_hook("checkout/1", "install")
        fake.write_client_files(tmp_path)
        yield fake


@pytest.mark.parametrize("program", examples("sources.md"), ids=["source", "push"])
def test_the_sources_of_your_own_pass_their_own_assertions(program):
    assert output_of(program) == ""


async def test_the_python_api_examples_read_a_controller(controller):
    under_trio, plain = [await trio.to_thread.run_sync(output_of, program) for program in examples("python-api.md")]
    assert "name='checkout/0'" in under_trio
    assert 'checkout/1 has failed: hook failed: "install"' in under_trio
    assert plain.endswith(" units are idle\n")


async def test_the_client_example_reads_a_daemon(controller):
    (program,) = examples("replication.md")
    async with Daemon("--juju", "prod") as daemon:
        output = await trio.to_thread.run_sync(output_of, program.replace("http://127.0.0.1:9470", daemon.url))
    assert output == 'checkout/1 hook failed: "install"\n'


async def test_the_embedded_server_example_serves(controller):
    (program,) = examples("http.md")
    output = await trio.to_thread.run_sync(output_of, f"{program}\nimport trio\ntrio.run(main)")
    assert output.startswith("http://127.0.0.1:")


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/tutorials/*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    assert list(filter(is_broken, links)) == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_guide_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / page).read_text())
    missing = [name for name in named if not (ROOT / name).exists() and not (ROOT / "cachewatch" / name).exists()]
    assert named and set(missing) <= {"cli/commands/_NAME.py"}
