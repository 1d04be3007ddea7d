"""Stores on each back end. Import the fixtures into a conftest.py, with `# noqa: F401`."""

import functools
import math
import sqlite3
from pathlib import Path

import pytest
import trio
import yaml

from cachewatch.store import KubernetesStore, SQLiteStore, _sqlite_file
from cachewatch.store._sqlite import Commit
from cachewatch.store._sqlite_file import Batch

from .waiting import PATIENCE

CRDS = Path(__file__).parents[2] / "config" / "crds.yaml"
RECORDS = "/apis/cachewatch.dev/v1/namespaces/{}/records"


@functools.cache
def install_crds(lab):
    definition, role = yaml.safe_load_all(CRDS.read_text())
    lab.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    lab.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", role)
    lab.wait_for(RECORDS.format("default"))


def store_from(settings):
    """A store from plain data, which can be passed to another process."""
    return (SQLiteStore if "path" in settings else KubernetesStore)(**{"timeout": PATIENCE, **settings})


class InlineStore(SQLiteStore):
    """The real SQL on a database in memory, with no threads: for virtual time. Replicas share one open object.

    `failure`, if set, is raised by every call; `writes` counts those that changed something; the cache hears of each
    write `delay` seconds late.
    """

    def __init__(self):
        super().__init__("inline")
        self.failure, self.writes, self.delay = None, 0, 0

    async def _open(self):
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        for statement in _sqlite_file._SCHEMA:
            self._db.execute(statement)

    async def _close(self):
        self._db.close()

    def _writer(self):
        return self

    def _feed(self, kinds):
        feed = super()._feed(kinds)
        feed.pauses = (math.inf, math.inf)
        return feed

    async def _read(self, read, *arguments):
        await trio.lowlevel.checkpoint()
        if self.failure:
            raise self.failure
        return read(self._db, *arguments)

    async def write(self, method, record, argument):
        batch = await self._read(Batch, self._path, [record])
        result = method(batch, record, argument)
        batch.store()
        self.writes += batch.head != batch.after
        if self.delay:
            trio.lowlevel.spawn_system_task(
                self._tell_late, batch, trio.current_time() + self.delay + batch.head * 1e-9
            )
        else:
            self._committed(Commit(batch.after, batch.head, batch.ops, batch.size))
        await trio.lowlevel.cancel_shielded_checkpoint()
        return result

    async def _tell_late(self, batch, when):
        await trio.sleep_until(when)
        self._committed(Commit(batch.after, batch.head, batch.ops, batch.size))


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
