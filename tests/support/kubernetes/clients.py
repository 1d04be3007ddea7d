"""Programs on other people's clients: `python kube_clients.py NAME NAMESPACE`, with $KUBECONFIG set.

They run in the environment that `make clients` builds. A reader prints one line of JSON, and a follower one per event.
"""

import json
import sys
import threading


def show(*values):
    print(json.dumps(values, default=str), flush=True)


def official_api():
    from kubernetes import client, config

    config.load_kube_config()
    return client.CoreV1Api()


def official_reader(namespace):
    from kubernetes import client, dynamic

    api = official_api()
    plain = api.api_client.sanitize_for_serialization
    first = api.list_namespaced_pod(namespace, limit=2)
    second = api.list_namespaced_pod(namespace, limit=2, _continue=plain(first.metadata)["continue"])
    try:
        missing = api.read_namespaced_pod("missing", namespace)
    except client.ApiException as error:
        missing = error.status, json.loads(error.body)
    discovered = dynamic.DynamicClient(api.api_client, cache_file="discovery.json").resources
    show(
        plain(first.items + second.items),
        plain(api.list_namespaced_pod(namespace, label_selector="tier=web").items),
        plain(api.list_pod_for_all_namespaces(field_selector=f"metadata.namespace={namespace}").items),
        plain(api.read_namespaced_pod("pod-1", namespace)),
        missing,
        plain(client.VersionApi().get_code()),
        discovered.get(api_version="apps/v1", kind="Deployment").get(namespace=namespace).to_dict()["items"],
    )


def kr8s_reader(namespace):
    import kr8s
    from kr8s.objects import Deployment, Pod

    def found(*arguments, **options):
        return [each.to_dict() for each in kr8s.get(*arguments, namespace=namespace, **options)]

    pod = Pod.get("pod-1", namespace=namespace)
    pod.wait("condition=Ready")
    show(
        found("pods"),
        found("po", label_selector={"tier": "web"}),
        found("pods", field_selector="status.phase=Running"),
        found("wdg"),
        pod.to_dict(),
        Pod("missing", namespace=namespace).exists(),
        [each.name for each in Deployment.get("web", namespace=namespace).pods()],
        kr8s.version(),
    )


def official_watch(namespace):
    from kubernetes import watch

    for event in watch.Watch().stream(official_api().list_namespaced_pod, namespace, resource_version="0"):
        show(event["type"], event["raw_object"])


def official_informer(namespace):
    from kubernetes.informer import SharedInformer

    api = official_api()
    informer = SharedInformer(api.list_namespaced_pod, namespace=namespace)
    plain = api.api_client.sanitize_for_serialization
    for event in ("ADDED", "MODIFIED", "DELETED"):
        informer.add_event_handler(event, lambda pod, event=event: show(event, plain(pod)))
    informer.add_event_handler("ERROR", lambda error: show("ERROR", error))
    informer.start()
    threading.Event().wait()


def kr8s_watch(namespace):
    import kr8s

    for event, pod in kr8s.api().watch("pods", namespace=namespace, since="0"):
        show(event, pod.to_dict())


def kopf_operator(namespace):
    import kopf

    @kopf.on.event("pods")
    def report(event, **_):
        show(event["type"] or "ADDED", event["object"])  # a listed object has no type

    kopf.run(namespaces=[namespace], standalone=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
