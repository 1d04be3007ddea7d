"""A daemon with 50,000 Pods: 20 relists while it is queried, then a million Pods that come and go.

The server is a stand-in that serves copies of a real Pod. There is no peer: the daemon is compared with itself.
"""

import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.kubernetes.lab import KubeLab
from tests.support.kubernetes.scripted import write_kubeconfig

from ._harness import MB, SERVE, Child, figure, free_port, http_get, ratio, wait_until_ready

SERVER = Path(__file__).with_name("_kube_server.py")


def run(quick: bool) -> None:
    pods, relists, churn = (5_000, 3, 20_000) if quick else (50_000, 20, 1_000_000)
    with tempfile.TemporaryDirectory() as directory, Child([sys.executable, "-P", SERVER, pods]) as server:
        with KubeLab(directory) as lab:
            lab.seed(1)
            server.send_line(json.dumps(lab.get("/api/v1/pods")["items"][0]))
        config, address = write_config(Path(directory), server.read_json()), f"127.0.0.1:{free_port()}"
        with Child([*SERVE, config, "--listen", address, "--log-level", "error"]) as daemon:
            url = f"http://{address}"
            wait_until_ready(url, daemon)
            server.read_json()  # a watch is open
            print(f"  {pods:,} Pods, {relists} relists, {churn:,} short-lived Pods", flush=True)
            measure_relists(server, daemon, f"{url}/v1/entities/pods", pods, relists)
            measure_churn(server, daemon, f"{url}/v1/entities/pods", churn)


def write_config(directory: Path, port: int) -> Path:
    write_kubeconfig(directory / "stand-in", f"http://127.0.0.1:{port}")
    # The stand-in sends no bookmarks, and times no watch out.
    source = 'type = "kubernetes"\nkubeconfig = "stand-in"\nresources = ["pods"]\nidle_timeout = "1h"'
    (directory / "config.toml").write_text(f"[sources.cluster]\n{source}\n")
    return directory / "config.toml"


def measure_relists(server: Child, daemon: Child, url: str, pods: int, relists: int) -> None:
    def relist() -> None:
        for _ in range(relists):
            server.send_line("expire")
            server.read_json()

    before, settled, delays = revision(url), daemon.settle(), []
    with ThreadPoolExecutor(1) as pool:
        relisting = pool.submit(relist)
        while not relisting.done():
            delays.append(timed(f"{url}?scope=ns-07&limit=10"))
            time.sleep(0.05)
        relisting.result()
    after = daemon.settle()
    if revision(url) != before:
        raise RuntimeError("relists of unchanged Pods made changes")
    ratio("peak memory in the relists, to settled", after.peak / MB, settled.rss / MB, "MB", at_most=1.3)
    ratio(
        "p99 of a query meanwhile, to 100 ms",
        statistics.quantiles(delays, n=100, method="inclusive")[98],
        100,
        "ms",
        at_most=1,
    )
    figure("Pods relisted per second of CPU", pods * relists / (after.cpu - settled.cpu))
    figure("memory of the whole daemon, per Pod", settled.rss / pods, "bytes")
    figure("a `where` filter over every Pod", timed(f"{url}?where=spec.nodeName=none"), "ms")


def measure_churn(server: Child, daemon: Child, url: str, churn: int) -> None:
    before, usages = revision(url), []
    for count in (churn // 10, churn - churn // 10):
        server.send_line(str(count))
        server.read_json()
        usages.append(daemon.settle())
    if (changes := revision(url) - before) != 2 * churn:
        raise RuntimeError(f"the daemon saw {changes} changes, not {2 * churn}")
    ratio("memory after the churn, to after a tenth of it", usages[1].rss / MB, usages[0].rss / MB, "MB", at_most=1.05)


def revision(url: str) -> int:
    return int(json.loads(http_get(f"{url}?limit=1")[1])["revision"].rpartition("-")[2])


def timed(url: str) -> float:
    began = time.perf_counter()
    if (status := http_get(url)[0]) != 200:
        raise RuntimeError(f"{url} answered {status}")
    return (time.perf_counter() - began) * 1000
