"""The libraries of `kube_sync`. Each syncs all Pods and counts changes, and answers a line with what it holds."""

import gc
import json
import sys


def report(pods: int, changes: int) -> None:
    print(json.dumps({"pods": pods, "changes": changes}), flush=True)


def wait_for_the_start() -> None:
    report(0, 0)
    sys.stdin.readline()


def answer_requests(look) -> None:
    report(*look())
    for line in sys.stdin:
        if line.strip() == "collect":
            gc.collect()
        report(*look())


def official(kubeconfig: str) -> None:
    import time

    from kubernetes import client, config
    from kubernetes.informer import SharedInformer

    config.load_kube_config(kubeconfig)
    informer = SharedInformer(client.CoreV1Api().list_pod_for_all_namespaces)
    wait_for_the_start()
    changes = 0

    def count(_) -> None:
        nonlocal changes
        changes += 1

    informer.add_event_handler("MODIFIED", count)
    informer.start()
    while informer._resource_version is None:  # it has no public way to say that it has synced
        time.sleep(0.05)
    answer_requests(lambda: (len(informer.cache.list_keys()), changes))


def lightkube(kubeconfig: str) -> None:
    import threading

    from lightkube import Client, KubeConfig
    from lightkube.resources.core_v1 import Pod

    client = Client(KubeConfig.from_file(kubeconfig), timeout=600)
    wait_for_the_start()
    listing = client.list(Pod, namespace="*", chunk_size=500)
    pods = {(pod.metadata.namespace, pod.metadata.name): pod for pod in listing}
    changes = 0

    def follow() -> None:
        nonlocal changes
        for _, pod in client.watch(Pod, namespace="*", resource_version=listing.resourceVersion):
            pods[pod.metadata.namespace, pod.metadata.name] = pod
            changes += 1

    threading.Thread(target=follow, daemon=True).start()
    answer_requests(lambda: (len(pods), changes))


def embedded(kubeconfig: str) -> None:
    import trio

    import cachewatch
    from cachewatch import kubernetes

    async def main() -> None:
        changes = 0

        async def count(task_status=trio.TASK_STATUS_IGNORED) -> None:
            nonlocal changes
            async with cache.watch("pods") as watch:
                task_status.started()
                async for change in watch:
                    changes += not isinstance(change, cachewatch.Added)

        source = kubernetes.Source(resources=["pods"], kubeconfig=kubeconfig)
        wait_for_the_start()
        async with cachewatch.open_cache(source) as cache, trio.open_nursery() as nursery:
            await cache.ready()
            if "--count" in sys.argv:  # it is first told of every Pod, which is not part of syncing
                await nursery.start(count)
            await trio.to_thread.run_sync(answer_requests, lambda: (len(cache.list("pods")), changes))
            nursery.cancel_scope.cancel()

    trio.run(main)


if __name__ == "__main__":
    {"official": official, "lightkube": lightkube, "embedded": embedded}[sys.argv[1]](sys.argv[2])
