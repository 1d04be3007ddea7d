"""Builds a page for each site in records/, publishes it, and takes it down when its entry goes."""

import html
import shutil
from pathlib import Path

from cachewatch.control import Plan, Step

BUILT = Path(__file__).with_name("built")


def render(record):
    return f"<h1>{html.escape(str(record.get('title', '')))}</h1>\n"


def make_folder(site, context):
    if not (BUILT / site.name).exists():
        (BUILT / site.name).mkdir(parents=True)
        return "made the folder"
    return None


def remove_folder(site, context):
    if (BUILT / site.name).exists():
        shutil.rmtree(BUILT / site.name)
        return "removed the folder"
    return None


def is_built(site, context):
    page = BUILT / site.name / "index.html"
    return page.exists() and page.read_text("utf-8") == render(site.spec["record"])


async def publish(site, context):
    await context.set_status(site, {"page": f"{site.name}/index.html"})


def setup(control):
    @control.handler("build", pool="/builds")
    def build(job, context):
        (BUILT / job.subject / "index.html").write_text(render(job.input), "utf-8")

    async def is_idle(site, context):
        return not await control.jobs.list(action="build", subject=site.name)

    async def submit(site, context):
        if await is_idle(site, context) and not is_built(site, context):
            await control.jobs.submit("build", site.name, site.spec["record"], again=True)
            return "submitted a build"
        return None

    steps = [
        Step("folder", make_folder, delete=remove_folder),
        Step("build", submit, requires=["folder"], ready=is_built, post_ready=publish, gone=is_idle),
    ]
    control.steps("site", Plan(steps, name="site", check_interval="1s"), finalizer="example.com/site")
