"""Checked by mypy and pyright, and never run. Each `type: ignore` marks a mistake that both must catch."""

from typing import Any, assert_type

from lightkube.resources.core_v1 import ConfigMap, Pod

import cachewatch
from cachewatch import Cache, Key, all_of
from cachewatch.control import Context, Control
from cachewatch.kubernetes import Object

control = Control()


async def reads(cache: Cache) -> None:
    assert_type(cache.list(Pod)[0], Pod)
    assert_type(cache.get(Pod, "web"), Pod | None)
    assert_type(cache.items(Pod)[0][1], Pod)
    assert_type(cache.at("5m").list(Pod)[0], Pod)
    assert_type(cache.list(Object)[0], Object)
    assert_type(cache.list("pods")[0], Any)
    assert_type(await cache.wait_for(all_of(Pod)), list[Pod])
    assert_type(await cache.wait_for(all_of("pods")), list[Any])
    async with cache.watch(Pod) as changes:
        async for change in changes:
            assert_type(change.value, Pod)
    assert_type(cachewatch.start().list(Pod)[0], Pod)


@control.reconciler(Pod)
async def pods(key: Key[Pod], context: Context) -> None:
    assert_type(context.get(key), Pod | None)
    assert_type(context.list(ConfigMap), list[ConfigMap])
    assert_type(context.items(ConfigMap)[0][1], ConfigMap)


@control.reconciler("pods")
async def by_name(key: Key, context: Context) -> None:
    source, kind, scope, name = key
    assert_type(source + kind + scope + name, str)
    print(context.get(key).name, context.get(Key("cluster", "pods", "a", "b")).name)


async def of_pods(key: Key[Pod], context: Context) -> None: ...


control.reconciler(ConfigMap)(of_pods)  # type: ignore
