"""Reads by class, on a real API server."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar, TypedDict

import attrs
import msgspec
import pydantic
import pytest
from lightkube.generic_resource import create_namespaced_resource
from lightkube.models import apps_v1, core_v1
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.autoscaling_v1 import HorizontalPodAutoscaler
from lightkube.resources.core_v1 import ConfigMap, Pod, Secret

import cachewatch
from cachewatch import Added, BadQuery, NotReady, Removed, Updated, WaitTimeout, all_of, any_of, gone
from cachewatch.control import Control, Plan, Step, changed, open_control
from cachewatch.kubernetes import Object, told_type
from tests.support.kubernetes.watching import kube_source, synced
from tests.support.stores import InlineStore
from tests.support.waiting import until


class Sizes(msgspec.Struct):
    size: str

    def __post_init__(self):
        int(self.size)


class Sized(msgspec.Struct, rename="camel"):
    data: Sizes
    api_version: str = "v1"
    kind: str = "ConfigMap"


@dataclasses.dataclass
class Data:
    apiVersion: ClassVar[str] = "v1"
    kind: ClassVar[str] = "ConfigMap"
    data: dict[str, str]


@attrs.define
class Attrs:
    data: dict[str, str]
    apiVersion: str = "v1"
    kind: str = "ConfigMap"


class Model(pydantic.BaseModel):
    api_version: str = pydantic.Field("v1", alias="apiVersion")
    kind: str = "ConfigMap"
    data: dict[str, str]


@pytest.fixture
def put(kube_lab, maps):
    def put(name, size):
        if kube_lab.request("GET", f"{maps}/{name}")[0] == 404:
            return kube_lab.create(maps, {"metadata": {"name": name}, "data": {"size": size}})
        return kube_lab.patch(f"{maps}/{name}", {"data": {"size": size}})

    return put


@pytest.fixture
def watching(kube_lab, kube_namespace):
    kube_lab.create(f"/api/v1/namespaces/{kube_namespace}/secrets", {"metadata": {"name": "a"}, "data": {"k": "c2Vj"}})
    return lambda *more, **options: synced(
        kube_lab, "configmaps", "secrets", *more, namespaces=[kube_namespace], **options
    )


@pytest.mark.parametrize("cls", [ConfigMap, core_v1.ConfigMap, Data, Attrs, Model])
async def test_a_class_selects_its_kind_and_gets_its_own_instances(cls, put, watching):
    put("a", "1"), put("b", "2")
    async with watching() as cache:
        found = cache.list(cls)
        assert [(type(each), each.data["size"]) for each in found] == [(cls, "1"), (cls, "2")]
        assert [value for _, value in cache.items(cls)] == found == await cache.wait_for(all_of(cls))
        assert cache.get(cls, "a") == found[0]
        assert sum(cache.count(cls, by="namespace").values()) == 2
        assert cache.list(cls, predicate=lambda each: each.data["size"] == "2") == found[1:]
        cache.add_index(cls, "size", lambda each: each.data["size"])
        assert cache.list(cls, index={"size": "2"}) == found[1:]
        found[0].data["size"] = "changed"
        assert cache.get(cls, "a").data == {"size": "1"}
        assert [type(each) for each in cache.list(Object)] == [Object] * 3


def test_lightkubes_other_classes_tell_their_kinds():
    assert told_type(apps_v1.Deployment) == ("Deployment", "apps/v1")
    assert told_type(core_v1.Event) == ("Event", "v1")  # it has required fields
    assert told_type(create_namespaced_resource("a.dev", "v2", "Thing", "things")) == ("Thing", "a.dev/v2")
    assert told_type(core_v1.PodSpec) is told_type(core_v1.ObjectReference) is None


async def test_a_class_that_cannot_be_answered_is_refused_with_the_cure(watching):
    class Plain(TypedDict):
        data: dict

    @dataclasses.dataclass
    class Head:
        metadata: dict
        apiVersion: str = "v1"
        kind: str = "ConfigMap"

    async with watching("hpa", metadata_only=True) as cache:
        for cls, cure in [
            (Sizes, "Sizes does not say which Kubernetes kind it is; give it defaults"),
            (Plain, "Plain does not say"),
            (Pod, 'Pod is not watched; put "pod" in'),
            (HorizontalPodAutoscaler, 'watched in autoscaling/v2; put "horizontalpodautoscaler.v1.autoscaling"'),
            (ConfigMap, "only the apiVersion, kind, metadata of configmaps is kept"),
        ]:
            with pytest.raises(BadQuery, match=cure):
                cache.list(cls)
        with pytest.raises(BadQuery, match="metadata of configmaps"):
            cache.get(ConfigMap, "a")
        assert cache.list(Head) == []
    async with watching("pod", "horizontalpodautoscaler.v1.autoscaling") as cache:
        assert cache.list(Pod) == cache.list(HorizontalPodAutoscaler) == []


async def test_an_object_that_does_not_fit_is_unknown(put, watching):
    put("a", "1"), put("b", "big")
    async with watching() as cache:
        cache.add_index(Sized, "size", lambda each: each.data.size)
        for filters in [{}, {"predicate": lambda each: True}, {"index": {"size": "1"}}]:
            found = cache.list(Sized, **filters)
            assert found == [Sized(Sizes("1"))]
            assert "does not fit the class Sized" in found.incomplete[0]
        with pytest.raises(NotReady, match="does not fit"):
            cache.get(Sized, "b")
        for condition in [all_of(Sized), gone(Sized, name="b"), lambda reader: len(reader.list(Sized)) == 1]:
            with pytest.raises(WaitTimeout):
                await cache.wait_for(condition, timeout=0)
        assert await cache.wait_for(any_of(Sized)) == [Sized(Sizes("1"))]


async def test_a_watch_keeps_the_last_value_that_fitted(kube_lab, maps, put, watching):
    put("a", "1"), put("b", "big")
    async with watching() as cache, cache.watch(Sized) as changes:
        seen = [await anext(changes)]
        put("a", "big"), put("b", "2")
        seen.append(await anext(changes))
        assert len(changes.incomplete) == 1
        put("a", "3"), put("a", "big"), kube_lab.delete(f"{maps}/a")
        seen += [await anext(changes), await anext(changes)]
        assert changes.incomplete == ()
    told = [(type(each), each.key.name, each.value.data.size) for each in seen]
    assert told == [(Added, "a", "1"), (Added, "b", "2"), (Updated, "a", "3"), (Removed, "a", "3")]
    assert seen[2].old == Sized(Sizes("1"))


async def test_the_past_is_typed(kube_lab, kube_namespace, put, tmp_path):
    put("a", "1"), put("b", "big")
    source = kube_source(kube_lab, "configmaps", namespaces=[kube_namespace])
    async with cachewatch.open_cache(source, history=True, state_dir=tmp_path) as cache:
        await cache.ready()

        def recorded():
            with contextlib.suppress(BadQuery):
                return len(cache.history("configmaps")) == 2

        await until(recorded)
        assert cache.at(datetime.now(UTC)).get(Sized, "a") == Sized(Sizes("1"))
        changes = cache.history(Sized)
        assert ([each.new for each in changes], len(changes.incomplete)) == ([Sized(Sizes("1"))], 1)


async def test_a_reconciler_gets_its_class(kube_lab, kube_namespace, maps, put):
    put("a", "1"), put("b", "big")
    control, seen, mapped = Control(), [], []

    @control.reconciler(Sized, when=changed("generation"))  # which the class lacks
    async def sizes(key, context):
        seen.append((key.name, context.get(key)))

    @sizes.on_gone
    async def went(key, last, context):
        seen.append(("gone", last))

    @sizes.watches(ConfigMap, when=lambda change: change.value.data["size"] == "2")
    def related(key, value, cache):
        mapped.append(type(value))

    source = kube_source(kube_lab, "configmaps", namespaces=[kube_namespace])
    async with InlineStore() as store, open_control(control, source, store=store):
        await until(lambda: seen)
        put("b", "2")
        await until(lambda: "b" in dict(seen) and mapped)
        kube_lab.delete(f"{maps}/a")
        await until(lambda: "gone" in dict(seen))  # a retry of the other may come after it
    assert dict(seen) == {"a": Sized(Sizes("1")), "b": Sized(Sizes("2")), "gone": Sized(Sizes("1"))}
    assert ("b", None) not in seen
    assert set(mapped) == {ConfigMap}


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "basedpyright"])
def test_type_checkers_know_the_classes(checker, tmp_path):
    root, sample = Path(cachewatch.__file__).parents[1], tmp_path / "sample.py"
    sample.write_text(Path(__file__).with_name("typed_sample.py").read_text())
    config = {"typeCheckingMode": "standard", "extraPaths": [str(root)], "enableTypeIgnoreComments": True}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config | {"reportUnnecessaryTypeIgnoreComment": "error"}))
    flags = {
        "mypy": ["--strict", "--follow-imports=silent", f"--cache-dir={root / '.mypy_cache'}"],
        "basedpyright": ["--pythonpath", sys.executable],
    }
    command = [sys.executable, "-m", checker, *flags[checker], sample.name]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "MYPYPATH": str(root)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


async def test_steps_get_their_class_and_write_with_it(kube_lab, kube_namespace, maps, put):
    put("a", "1")
    control, seen = Control(), []

    async def copy(parent, context):
        manifest = Secret(metadata=ObjectMeta(name=f"of-{parent.metadata.name}"), type="Opaque")
        seen.append((type(parent), type(await context.apply(manifest, owner=parent))))

    plan = Plan([Step("copy", copy, delete=lambda parent, context: seen.append(type(parent)))], name="copies")
    control.steps(ConfigMap, plan, finalizer="a.dev/b", status=False)
    source = kube_source(kube_lab, "configmaps", namespaces=[kube_namespace])
    async with InlineStore() as store, open_control(control, source, store=store):
        await until(lambda: seen)
        kube_lab.delete(f"{maps}/a")
        await until(lambda: not kube_lab.get(maps)["items"])
    assert set(seen) == {(ConfigMap, Secret), ConfigMap}
