"""The two operators of `reconcile`. Each prints a line once it has started and has been called for every object."""

import os
import sys

GROUP = "bench.example.com"
name, kubeconfig, namespace, count, directory, task = sys.argv[1:]
seen = set()


def saw(*names):
    before = len(seen)
    seen.update(names)
    if len(seen) == int(count) and (before < len(seen) or not names):
        print("{}", flush=True)


def run_cachewatch():
    import trio

    from cachewatch import kubernetes
    from cachewatch.control import Control, changed, open_control

    control = Control()

    @control.reconciler("widgets", when=changed("generation"), workers=16)
    async def report_size(key, context):
        widget = context.get(key)
        size = widget["spec"]["size"]
        if task == "write":
            await context.set_status(widget, {"size": size})
        saw(key.name)

    async def main():
        source = kubernetes.Source(resources=[f"widgets.{GROUP}"], namespaces=[namespace], kubeconfig=kubeconfig)
        async with open_control(control, source, store=f"{directory}/{namespace}.db") as cache:
            await cache.ready()
            saw()
            await trio.sleep_forever()

    trio.run(main)


def run_kopf():
    import logging

    import kopf

    os.environ["KUBECONFIG"] = kubeconfig
    logging.disable(logging.INFO)

    @kopf.on.startup()
    async def configure(settings, **_):
        settings.posting.enabled = False
        saw()

    @kopf.on.create(GROUP, "v1", "widgets")
    async def report_size(name, spec, patch, **_):
        size = spec["size"]
        if task == "write":
            patch.status["size"] = size
        saw(name)

    kopf.run(namespaces=[namespace], standalone=True)


{"cachewatch": run_cachewatch, "kopf": run_kopf}[name]()
