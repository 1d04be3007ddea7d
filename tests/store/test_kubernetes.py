"""What is particular to Kubernetes: the objects, rights and outages."""

import pytest

import cachewatch
from cachewatch.store import KubernetesStore, StoreError, Unavailable
from tests.support.stores import RECORDS, install_crds, store_from
from tests.support.waiting import until


@pytest.fixture
def settings(kube_lab, kube_namespace):
    install_crds(kube_lab)
    return {"kubeconfig": kube_lab.kubeconfig, "namespace": kube_namespace}


async def test_objects_keep_their_stored_form_and_name_their_owners_to_the_cluster(settings, kube_lab, kube_namespace):
    async with store_from(settings) as store:
        owner = await store.create("site", "shop")
        await store.create("job", "mysql/0 restart", spec={"a": 1}, owners=[owner.as_owner()])
    job, site = kube_lab.get(RECORDS.format(kube_namespace))["items"]
    assert job["metadata"]["name"] == "job-mysql-0-restart-b21928d6b8155ca657a8145ebd3e100a"
    assert job["metadata"]["labels"] == {"cachewatch.dev/kind": "job"}
    assert (job["record"]["kind"], job["record"]["name"], job["spec"]) == ("job", "mysql/0 restart", {"a": 1})
    [reference] = job["metadata"]["ownerReferences"]
    assert (reference["name"], reference["uid"]) == (site["metadata"]["name"], site["metadata"]["uid"])


async def test_a_list_is_whole_across_pages(settings):
    async with store_from(settings) as store:
        names = [(await store.create("site", f"shop-{number:02}")).name for number in range(70)]
        assert [each.name for each in await store.list("site")] == names


async def test_a_copy_made_by_hand_is_not_taken_for_the_record(settings, kube_lab, kube_namespace):
    async with store_from(settings) as store, cachewatch.open_cache(store.source(["note"])) as cache:
        made = await store.create("note", "a")
        [copy] = kube_lab.get(RECORDS.format(kube_namespace))["items"]
        copy |= {"metadata": {"name": "copy", "labels": copy["metadata"]["labels"]}, "spec": {"copy": True}}
        kube_lab.create(RECORDS.format(kube_namespace), copy)
        await store.wait_until_cached(cache, last := await store.create("note", "b"))
        assert cache.list("note") == await store.list("note") == [made, last]


async def test_missing_rights_are_named_and_the_shipped_role_is_enough(settings, kube_lab, kube_namespace):
    async with store_from({**settings, "context": "nobody"}) as store:
        with pytest.raises(StoreError, match="403") as raised:
            await store.get("note", "a")
        assert type(raised.value) is StoreError
        binding = {
            "metadata": {"name": "store"},
            "roleRef": {"kind": "ClusterRole", "name": "cachewatch-store"},
            "subjects": [{"kind": "User", "name": "nobody"}],
        }
        kube_lab.create(f"/apis/rbac.authorization.k8s.io/v1/namespaces/{kube_namespace}/rolebindings", binding)
        while True:
            try:
                made = await store.create("note", "a")
                break
            except StoreError as error:
                assert "403" in str(error)
        async with cachewatch.open_cache(store.source(["note"])) as cache:
            await cache.ready()
            await store.wait_until_cached(cache, await store.delete(await store.update(made, spec={"n": 1})))


async def test_a_missing_namespace_is_not_a_missing_record(settings):
    async with store_from({**settings, "namespace": "nowhere"}) as store:
        with pytest.raises(StoreError, match='"nowhere" not found') as raised:
            await store.create("note", "a")
        assert type(raised.value) is StoreError
    with pytest.raises(cachewatch.ConfigError, match="namespace"):
        KubernetesStore(**{**settings, "namespace": "../x"})


async def test_a_missing_definition_and_an_outage_are_told_apart_and_both_heal(crash_lab):
    settings = {"kubeconfig": crash_lab.kubeconfig, "namespace": crash_lab.namespace()}
    async with store_from(settings) as store, cachewatch.open_cache(store.source(["note"])) as cache:
        if crash_lab.request("GET", RECORDS.format("default"))[0] == 404:
            with pytest.raises(StoreError, match=r"crds\.yaml"):
                await store.get("note", "a")
            await until(lambda: "crds.yaml" in str(cache.health()), cache.health)
        install_crds(crash_lab)
        made = await store.create("note", "a")
        await store.wait_until_cached(cache, made)
        await crash_lab.aio.stop_api()
        with pytest.raises(Unavailable):
            await store.delete(made)
        await until(lambda: cache.list("note").stale)
        await crash_lab.aio.start_api()
        await crash_lab.aio.wait_for(RECORDS.format("default"))
        await store.wait_until_cached(cache, await store.delete(made), timeout=120)
        assert cache.list("note") == []
