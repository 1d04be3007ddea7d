"""Stores on each back end. Import the fixtures into a conftest.py, with `# noqa: F401`."""

import functools
from pathlib import Path

import pytest
import trio
import yaml

from cachewatch.store import KubernetesStore, MemoryStore, SQLiteStore
from tests.support.kubernetes.lab import DEFINITIONS
from tests.support.waiting import PATIENCE

CRDS = Path(__file__).parents[2] / "config" / "crds.yaml"
RECORDS = "/apis/cachewatch.dev/v1/namespaces/{}/records"


@functools.cache
def install_crds(lab):
    definition, role = yaml.safe_load_all(CRDS.read_text())
    lab.create(DEFINITIONS, definition)
    lab.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", role)
    lab.wait_for(RECORDS.format("default"))


def store_from(settings):
    """A store from plain data, which can be passed to another process."""
    return (SQLiteStore if "path" in settings else KubernetesStore)(**{"timeout": PATIENCE, **settings})


class InlineStore(MemoryStore):
    """For virtual time. Replicas share one open object.

    `failure`, if set, is raised by every call; `writes` counts those that changed something; the cache hears of each
    write `delay` seconds late.
    """

    def __init__(self):
        super().__init__()
        self.failure, self.writes, self.delay = None, 0, 0

    async def _read(self, read, *arguments):
        await trio.lowlevel.checkpoint()
        if self.failure:
            raise self.failure
        return read(self._db, *arguments)

    def _committed(self, commit):
        self.writes += commit.head != commit.after
        if self.delay:
            when = trio.current_time() + self.delay + commit.head * 1e-9
            trio.lowlevel.spawn_system_task(self._tell_late, commit, when)
        else:
            super()._committed(commit)

    async def _tell_late(self, commit, when):
        await trio.sleep_until(when)
        super()._committed(commit)


@pytest.fixture(params=["sqlite", pytest.param("kubernetes", marks=pytest.mark.xdist_group("kube_lab"))])
def store_settings(request, tmp_path):
    """The keyword arguments of an empty store."""
    if request.param == "sqlite":
        return {"path": str(tmp_path / "store.db")}
    lab = request.getfixturevalue("kube_lab")
    install_crds(lab)
    return {"kubeconfig": str(lab.kubeconfig), "namespace": lab.namespace()}


@pytest.fixture
def make_store(store_settings):
    """Each call gives a new, unopened store on the same data."""
    return functools.partial(store_from, store_settings)


@pytest.fixture
async def store(make_store):
    async with make_store() as opened:
        yield opened
