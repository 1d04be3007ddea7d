"""A first pass over 2,000 custom objects on a real API server: a reconciler against a kopf operator.

In the first row both copy a field of each object's spec into its status, with one write. In the second both only read
the field; kopf then still writes to each object, to note that it has handled it. kopf runs without peering, events or
logging. Each also runs on an empty namespace, and that is subtracted, so imports and login count for nobody.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.kubernetes.lab import KubeLab

from ._harness import Child, figure, peer_python, ratio

OPERATORS = Path(__file__).with_name("_operators.py")
GROUP = "bench.example.com"
OBJECTS = 2_000


def run(quick: bool) -> None:
    few, many = (200, OBJECTS) if quick else (OBJECTS, 10 * OBJECTS)
    pythons = {"cachewatch": sys.executable, "kopf": peer_python("kopf", "kopf")}
    with tempfile.TemporaryDirectory() as directory, KubeLab(directory) as lab:
        lab.define("widgets", GROUP, "Widget")
        idle = {name: first_pass(lab, name, python, 0, directory, "read") for name, python in pythons.items()}

        def cost(name: str, count: int, task: str = "write") -> float:
            return first_pass(lab, name, pythons[name], count, directory, task) - idle[name]

        peer = cost("kopf", OBJECTS)
        ours = {count: cost("cachewatch", count) for count in (few, many)}
        reading = [cost(name, OBJECTS, "read") for name in pythons]
    ratio("CPU, writing each status, against kopf", ours[OBJECTS], peer, "s", at_most=0.2)
    ratio("CPU, only reading, against kopf", *reading, "s", at_most=0.1)
    ratio(f"CPU, writing {many:,} statuses, against {few:,}", ours[many], ours[few], "s", at_most=12)
    for name, seconds in idle.items():
        figure(f"start-up of {name}, subtracted", seconds, "s")


def first_pass(lab: KubeLab, name: str, python: object, count: int, directory: str, task: str) -> float:
    """CPU seconds of a process that finds so many objects, until every status is written and it has gone quiet."""
    namespace = lab.namespace()
    path = f"/apis/{GROUP}/v1/namespaces/{namespace}/widgets"

    def create(number: int) -> None:
        head = {"apiVersion": f"{GROUP}/v1", "kind": "Widget", "metadata": {"name": f"widget-{number}"}}
        lab.create(path, {**head, "spec": {"size": number}})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create, range(count)))
    with Child([python, OPERATORS, name, lab.kubeconfig, namespace, count, directory, task]) as child:
        child.read_json()
        deadline = time.monotonic() + 600
        while task == "write" and not all(map(has_status, lab.get(path)["items"])):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} did not write every status")
            time.sleep(1)
        return child.settle(quiet=2).cpu


def has_status(widget: dict) -> bool:
    return widget.get("status", {}).get("size") == widget["spec"]["size"]
