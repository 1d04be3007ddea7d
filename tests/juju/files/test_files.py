"""Deltas and statuses as people save them."""

import contextlib
import copy
import json
import os

import pytest
import yaml

import cachewatch
from cachewatch import ConfigError, juju
from cachewatch.juju.files import _source
from cachewatch.pipeline import _files
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import feeds, model_delta, unit_delta
from tests.support.waiting import until

DELTAS = [model_delta(), unit_delta("web/0"), unit_delta("web/1")]
ACTIVE = {"workload-status": {"current": "active", "message": "prêt", "since": "09 Jun 2025 11:15:00+12:00"}}
STATUS = {
    "model": {"name": "shop", "type": "iaas", "version": "3.6.4"},
    "machines": {"0": {"instance-id": "pending", "containers": {"0/lxd/0": {"constraints": "mem=2G zones=a,b"}}}},
    "applications": {
        "web": {
            "charm": "web",
            "exposed": True,
            "version": "1.10",
            "units": {"web/0": ACTIVE | {"leader": True, "machine": "0"}, "web/1": dict(copy.deepcopy(ACTIVE))},
        }
    },
}


def lines(deltas):
    return "".join(f"{json.dumps(delta)}\n" for delta in deltas)


TEXTS = {
    "lines": lines(DELTAS),
    "lines without an end": lines(DELTAS).rstrip(),
    "array": json.dumps(DELTAS, indent=2),
    "reply": json.dumps({"request-id": 6, "response": {"deltas": DELTAS}}),
    "reply with the id last": json.dumps({"response": {"deltas": DELTAS}, "request-id": 6}, indent=1),
    "reply with other keys": json.dumps({"error": "", "response": {"deltas": DELTAS}}),
    "replies": lines([{"deltas": DELTAS[:2]}, {"deltas": []}, DELTAS[2:]]),
    "status": json.dumps(STATUS, ensure_ascii=False),
    "indented status": json.dumps(STATUS, indent=2),
    "yaml": yaml.safe_dump(STATUS, sort_keys=False, allow_unicode=True),
    "sorted yaml": yaml.safe_dump(STATUS, explicit_start=True),
}
SAVED = {
    "plain": str.encode,
    "returns": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "prompts": lambda text: f"[me@box ~]$ juju status\nWARNING: old client\n\n{text}\nme@box:~$ ".encode(),
}


@pytest.fixture(autouse=True)
def quick_following(monkeypatch):
    for module in (_source, _files):
        monkeypatch.setattr(module, "TICK", 0.02)


@contextlib.asynccontextmanager
async def loaded(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    async with cachewatch.open_cache(juju.FileSource(path, **options)) as cache:
        await cache.ready(timeout=60)
        yield cache


def replace(path, text):
    path.with_name(".new").write_text(text)
    path.with_name(".new").replace(path)


def units(cache):
    return names(cache, juju.Unit)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", TEXTS)
async def test_every_form_loads_however_it_was_saved(tmp_path, form, saved):
    async with loaded(tmp_path / "file", SAVED[saved](TEXTS[form])) as cache:
        assert names(cache, juju.Unit, scope="shop") == ["web/0", "web/1"]
        assert saved == "prompts" or feeds(cache)["file"].undecodable == {}
        if application := cache.get(juju.Application, "web"):
            assert (application.exposed, application.workload_version) == (True, "1.10")
            assert cache.get(juju.Unit, "web/0").workload_status.message == "prêt"
            assert cache.get(juju.Machine, "0/lxd/0").constraints == juju.Constraints(mem=2048, zones=("a", "b"))


@pytest.mark.parametrize("form", ["lines", "array", "reply"])
async def test_a_file_of_many_pieces_loads_whole(tmp_path, form):
    deltas = [unit_delta(f"web/{number}") for number in range(3000)]
    text = {"lines": lines(deltas), "array": json.dumps(deltas, indent=1), "reply": json.dumps({"deltas": deltas})}
    async with loaded(tmp_path / "file", text[form].encode("utf-16")) as cache:
        assert len(units(cache)) == 3000


async def test_bad_lines_are_reported_by_number_and_the_rest_is_loaded(tmp_path, caplog):
    text = (
        f'# saved by hand\n{lines(DELTAS[:2])}["unit", "cha\n\noops\n{lines([unit_delta("web/5", life=1), DELTAS[2]])}'
    )
    async with loaded(tmp_path / "file", text) as cache:
        assert units(cache) == ["web/0", "web/1"]
        report = str(feeds(cache)["file"].undecodable)
        assert len(feeds(cache)["file"].undecodable) == 3
    for number in (4, 6, 7):
        assert f"line {number}" in report
        assert f"line {number}" in caplog.text


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b"$ juju status\nModel  Controller  Cloud/Region  Version\nshop   prod\n", "--format=json"),
        (b'ERROR model "x" not found\n', 'only an error: ERROR model "x" not found'),
        (b"\x1f\x8b\x08\x00", "gunzip"),
        (b" \n", "it is empty"),
        (b"hello", "expected Juju deltas"),
    ],
)
def test_a_hopeless_file_is_refused_at_once(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "file.json").write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        juju.FileSource(tmp_path / "file.json")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (TEXTS["array"][:-40], "cut short"),
        (TEXTS["reply"][:-3], "cut short"),
        (TEXTS["status"][:-5], "truncated"),
        ('\n{"model":\n oops}', "line 3"),
        (TEXTS["status"] * 2, "one status to a file"),
        ('{"kind": "Pod"}', "neither Juju's status nor its deltas"),
        ('{"request-id": 1, "error": "permission denied"}', "permission denied"),
        ('{"model": ' + "[" * 400_000, "64 levels"),
        ("model:\n  name: [a\nmachines: {}\n", "not valid YAML"),
    ],
    ids=range(9),
)
async def test_a_broken_file_is_explained_never_counts_as_complete_and_can_be_mended(tmp_path, text, problem):
    (path := tmp_path / "file").write_text(text)
    async with cachewatch.open_cache(juju.FileSource(path)) as cache:
        assert problem in await until(lambda: feeds(cache)["file"].error)
        assert not cache.readiness()
        replace(path, TEXTS["status"])
        await cache.ready(timeout=60)


async def test_following_takes_appended_lines_once_they_are_whole(tmp_path):
    async with loaded(path := tmp_path / "file", "", follow=True) as cache:
        text = lines([*DELTAS, unit_delta("web/2")])
        with path.open("a") as file:
            file.write(text[:-30]), file.flush()
            await until(lambda: units(cache) == ["web/0", "web/1"])
            file.write(text[-30:] + lines([unit_delta("web/0", "remove")]))
        await until(lambda: units(cache) == ["web/1", "web/2"])
        assert feeds(cache)["file"].undecodable == {}


@pytest.mark.parametrize("write", [replace, lambda path, text: path.write_text(text)], ids=["renamed", "in place"])
@pytest.mark.parametrize("added", [[], ["web/2"], ["web/2", "web/3"]], ids=["shorter", "as long", "longer"])
async def test_a_replaced_file_is_a_new_snapshot(tmp_path, write, added):
    async with loaded(path := tmp_path / "file", TEXTS["lines"], follow=True) as cache, cache.watch() as watch:
        await drain(watch)
        write(path, lines([*DELTAS[:2], *map(unit_delta, added)]))
        os.utime(path, (0, 0))
        await until(lambda: units(cache) == ["web/0", *added])
        assert story(await drain(watch)) == [*(f"Added {name}" for name in added), "Removed web/1"]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
async def test_a_followed_status_that_vanishes_is_stale_not_empty(tmp_path, harm):
    async with loaded(path := tmp_path / "file", TEXTS["status"], follow=True) as cache:
        harm(path)
        await until(lambda: feeds(cache)["file"].error)
        assert units(cache) == ["web/0", "web/1"]
        replace(path, TEXTS["status"].replace("web/1", "web/2"))
        await until(lambda: units(cache) == ["web/0", "web/2"])


async def test_one_bad_entry_of_a_status_keeps_its_last_value_and_harms_no_other(tmp_path):
    async with loaded(path := tmp_path / "file", TEXTS["status"], follow=True) as cache:
        damaged = copy.deepcopy(STATUS)
        damaged["machines"]["0"] = "?"
        web = damaged["applications"]["web"]
        web["exposed"] = 7
        web["units"] = {"web/0": {"open-ports": ["http"], "subordinates": {"ntp/0": ACTIVE}}}
        replace(path, json.dumps(damaged))
        await until(lambda: units(cache) == ["ntp/0", "web/0"])
        assert names(cache, juju.Machine) == ["0", "0/lxd/0"]
        assert cache.get(juju.Application, "web").exposed
        assert "'http'" in feeds(cache)["file"].undecodable["unit web/0 in shop"]


async def test_a_subordinate_follows_its_own_applications_charm(tmp_path):
    def status(revision):
        web = {"units": {"web/0": {"subordinates": {"ntp/0": {}}}}}
        return json.dumps(STATUS | {"applications": {"web": web, "ntp": {"charm": f"local:ntp-{revision}"}}})

    async with loaded(path := tmp_path / "file", status(1), follow=True) as cache:
        replace(path, status(2))
        await until(lambda: cache.get(juju.Unit, "ntp/0").charm_url == "local:ntp-2")


async def test_relations_are_joined_only_where_there_is_no_doubt(tmp_path):
    related = {
        "a": {"peers": ["a"], "db": ["b"], "x": ["c"], "y": ["c"], "logs": ["filtered-out"]},
        "b": {"server": ["a"]},
        "c": {"p": ["a"], "q": ["a"]},
    }
    status = STATUS | {"applications": {name: {"relations": relations} for name, relations in related.items()}}
    async with loaded(tmp_path / "file", json.dumps(status)) as cache:
        assert names(cache, juju.Relation) == ["a:db b:server", "a:logs filtered-out", "a:peers", "a:x c", "a:y c"]


async def test_in_a_directory_models_come_and_go_and_a_broken_file_keeps_its_own(tmp_path):
    (tmp_path / "a.json").write_text(TEXTS["status"])
    (tmp_path / "b.yaml").write_text(TEXTS["yaml"])
    (tmp_path / "README.md").write_text("Saved on Monday")
    async with loaded(tmp_path, follow=True) as cache:
        assert [model.model_uuid for model in cache.list(juju.Model)] == ["a.json", "b.yaml"]
        replace(tmp_path / "a.json", "{")
        (tmp_path / "b.yaml").rename(tmp_path / "c.yaml")
        await until(lambda: [model.model_uuid for model in cache.list(juju.Model)] == ["a.json", "c.yaml"])
        assert "cannot read a.json" in feeds(cache)["directory"].warning
        assert len(units(cache)) == 4


@pytest.mark.parametrize("follow", [False, True])
async def test_a_pipe_is_read_to_its_end_or_followed(tmp_path, follow):
    os.mkfifo(path := tmp_path / "pipe")
    async with cachewatch.open_cache(juju.FileSource(path, follow=follow)) as cache:
        await until(lambda: feeds(cache)["file"].state == "syncing")
        with path.open("w") as pipe:
            pipe.write(lines(DELTAS[:2])), pipe.flush()
            if follow:
                await cache.ready(timeout=60)
            pipe.write(lines(DELTAS[2:]))
        await until(lambda: units(cache) == ["web/0", "web/1"])
