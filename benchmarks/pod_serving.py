"""10,000 Pods on a real API server: a warm start against a cold one, and a GET of one Pod against the server's.

A start runs from launching the daemon to the first list that holds every Pod. wrk keeps 16 connections busy on one
thread. The API server speaks only TLS and checks a token, so the daemon is given both too.
"""

import contextlib
import http.client
import json
import re
import ssl
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.kubernetes.lab import KubeLab, make_pod, pod_path

from ._harness import SERVE, Child, free_port, http_get, ratio

TOKEN = "only-for-this-benchmark"


def run(quick: bool) -> None:
    pods, rounds, seconds = (500, 1, 2) if quick else (10_000, 5, 10)
    with tempfile.TemporaryDirectory() as name, KubeLab(name) as lab:
        lab.seed(pods)
        starts = []
        for number in range(rounds):
            config = write_config(lab, f'state_dir = "state-{number}"')
            starts.append((time_to_serve(config, pods), time_to_serve(config, pods)))
        cold, warm = map(statistics.median, zip(*starts, strict=True))
        ratio(f"warm start of {pods:,} Pods against a cold one", warm, cold, "s", at_most=0.5)
        ratio("GET of one Pod", *requests_per_second(lab, seconds), "/s", at_least=8)


def write_config(lab: KubeLab, top: str) -> Path:
    config = lab.directory / "cachewatch.toml"
    source = f'type = "kubernetes"\nkubeconfig = "{lab.kubeconfig}"\nresources = ["pods"]'
    config.write_text(f"{top}\n[sources.cluster]\n{source}\n")
    return config


def time_to_serve(config: Path, pods: int) -> float:
    address, began = f"127.0.0.1:{free_port()}", time.perf_counter()
    with Child([*SERVE, config, "--listen", address]) as daemon:
        while True:
            with contextlib.suppress(OSError):
                status, body = http_get(f"http://{address}/v1/entities/pods?limit=1")
                if status == 200 and json.loads(body)["total"] == pods:
                    took = time.perf_counter() - began
                    daemon.settle()
                    return took
            daemon.usage()
            time.sleep(0.02)


def requests_per_second(lab: KubeLab, seconds: int) -> tuple[float, float]:
    lab.ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.directory / "daemon.pem")
    (lab.directory / "token").write_text(TOKEN)
    config = write_config(lab, 'tls_cert_file = "daemon.pem"\ntoken_file = "token"')
    pod, port = make_pod(7)["metadata"], free_port()
    with Child([*SERVE, config, "--listen", f"127.0.0.1:{port}"]) as daemon:
        while not is_ready(port, lab):
            daemon.usage()
            time.sleep(0.1)
        daemon.settle()
        path = f"/v1/entities/pods?scope={pod['namespace']}&name={pod['name']}"
        ours = wrk(f"https://127.0.0.1:{port}{path}", TOKEN, seconds)
    return ours, wrk(lab.url + pod_path(7), lab.tokens["admin"], seconds)


def is_ready(port: int, lab: KubeLab) -> bool:
    tls = ssl.create_default_context(cafile=lab.ca_file)
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=tls)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    return False


def wrk(url: str, token: str, seconds: int) -> float:
    command = ["wrk", "-t1", "-c16", f"-d{seconds}s", "-H", f"Authorization: Bearer {token}", url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report:
        raise RuntimeError(f"{url} refused requests:\n{report}")
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])
