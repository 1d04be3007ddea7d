"""Which of 10,000 Pods restart? An expression asked of a daemon, beside `kubectl get -o json | jq`.

Both are whole commands, timed from launch to exit, in turns; both print names, which must agree. kubectl reads a real
API server, from which the daemon has synced beforehand.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.kubernetes.lab import KubeLab, make_pod, pod_path
from tests.support.tools import find_tool

from ._harness import SERVE, Child, free_port, ratio, wait_until_ready
from .pod_serving import write_config

EXPRESSION = "status.containerStatuses.exists(c, c.restartCount > 3)"
JQ = ".items[] | select(any(.status.containerStatuses[]; .restartCount > 3)) | .metadata.name"


def run(quick: bool) -> None:
    pods, rounds = (500, 1) if quick else (10_000, 5)
    with tempfile.TemporaryDirectory() as name, KubeLab(name) as lab:
        lab.seed(pods)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: report_status(lab, number), range(pods)))
        address = f"127.0.0.1:{free_port()}"
        ours = [sys.executable, "-m", "cachewatch", "get", "pods", "--expr", EXPRESSION, "-o", "name"]
        pipeline = '"$0" --kubeconfig "$1" get pods -A -o json | jq -r "$2"'
        theirs = ["bash", "-o", "pipefail", "-c", pipeline, find_tool("kubectl"), lab.kubeconfig, JQ]
        with Child([*SERVE, write_config(lab, ""), "--listen", address]) as daemon:
            wait_until_ready(f"http://{address}", daemon)
            daemon.settle()
            wanted = sorted(make_pod(number)["metadata"]["name"] for number in range(0, pods, 100))
            times = [(timed(theirs, wanted), timed([*ours, "--server", address], wanted)) for _ in range(rounds)]
        kubectl, cachewatch = map(statistics.median, zip(*times, strict=True))
        ratio(f"kubectl and jq over {pods:,} Pods, to an expression", kubectl, cachewatch, "s", at_least=10)


def report_status(lab: KubeLab, number: int) -> None:
    """As a kubelet would. One Pod in a hundred has restarted often."""
    pod = make_pod(number)
    running = {"ready": True, "restartCount": 0, "state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}
    statuses = [{"name": each["name"], "image": each["image"], **running} for each in pod["spec"]["containers"]]
    statuses[-1]["restartCount"] = 1 if number % 100 else 7
    lab.patch(f"{pod_path(number)}/status", {"status": {"phase": "Running", "containerStatuses": statuses}})


def timed(command: list[object], wanted: list[str]) -> float:
    began = time.perf_counter()
    printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    took = time.perf_counter() - began
    if sorted(name.rpartition("/")[2] for name in printed.split()) != wanted:
        raise RuntimeError(f"{command} printed other Pods: {printed:.200}")
    return took
