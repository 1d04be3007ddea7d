"""`cachewatch get pods -n NS` from a daemon, beside `kubectl get pods -n NS` from the API server.

Both are whole commands, timed from launch to exit, in turns, and must list the same Pods: a twentieth of 10,000. A
first round, which is not counted, lets kubectl cache its discovery and Python its bytecode, as an installation does.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from tests.support.kubernetes.lab import SEEDED_NAMESPACES, KubeLab, make_pod
from tests.support.tools import find_tool

from ._harness import SERVE, Child, free_port, ratio, wait_until_ready
from .pod_serving import write_config


def run(quick: bool) -> None:
    pods, rounds = (500, 3) if quick else (10_000, 15)
    with tempfile.TemporaryDirectory() as name, KubeLab(name) as lab:
        lab.seed(pods)
        address = f"127.0.0.1:{free_port()}"
        ours = [sys.executable, "-m", "cachewatch", "get", "--server", address]
        theirs = [find_tool("kubectl"), "get", "--kubeconfig", lab.kubeconfig, "--cache-dir", f"{name}/discovery"]
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{name}/bytecode"}
        names = sorted(make_pod(number)["metadata"]["name"] for number in range(0, pods, SEEDED_NAMESPACES))
        with Child([*SERVE, write_config(lab, ""), "--listen", address]) as daemon:
            wait_until_ready(f"http://{address}", daemon)
            daemon.settle()
            for label, named, target in ((f"a namespace of {len(names)} Pods", [], 1.5), ("one Pod", names[:1], None)):
                commands = [[*command, "pods", *named, "-n", "ns-00"] for command in (ours, theirs)]
                times = [[timed(command, env, named or names) for command in commands] for _ in range(1 + rounds)]
                ratio(f"get of {label}", *map(statistics.median, zip(*times[1:], strict=True)), "s", at_most=target)


def timed(command: list[object], env: dict[str, str], wanted: list[str]) -> float:
    began = time.perf_counter()
    printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, env=env).stdout
    took = time.perf_counter() - began
    if sorted(line.split()[0] for line in printed.splitlines()[1:]) != wanted:
        raise RuntimeError(f"{command} printed other Pods: {printed:.200}")
    return took
