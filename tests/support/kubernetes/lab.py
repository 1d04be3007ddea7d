"""A real kube-apiserver and etcd on loopback. No kubelet runs, and controllers only on request.

The methods block; in a Trio test, use `await lab.aio.METHOD(...)` for the slow ones.
"""

import base64
import contextlib
import hashlib
import http.client
import json
import secrets
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trustme

from tests.support.daemon import free_ports
from tests.support.tools import find_tool
from tests.support.waiting import PATIENCE, InThread

HOW_TO_INSTALL = "micromamba create -y -p .tools/kube -c conda-forge kubernetes-server kubernetes-client etcd"
HOST = "127.0.0.1"
SEEDED_NAMESPACES = 20
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class LabError(Exception):
    pass


class KubeLab:
    """`with KubeLab(directory) as lab:`. The kubeconfig has the contexts "admin" and "nobody", who has no rights.

    With `thrifty`, the servers skip fsync and collect garbage less often: right for a test, but not for a measurement.
    """

    def __init__(self, directory, *, thrifty=False):
        self._thrifty = thrifty
        self.directory = Path(directory)
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.url = f"https://{HOST}:{self.port}"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "nobody")}
        self.ca = trustme.CA()
        self.ca_file = self.directory / "ca.crt"
        self.kubeconfig = self.directory / "kubeconfig"
        self.aio = InThread(self)
        self._processes = {}
        self._threads = threading.local()
        self._connections = []

    def __enter__(self):
        self._write_credentials()
        # Its input closes however this process ends, even by SIGKILL; it then kills the group that the servers join.
        self._guard = subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)
        try:
            self.start_etcd()
            self.start_api()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._guard.stdin.close()
        for process in [self._guard, *self._processes.values()]:
            process.wait()
        self._disconnect()

    @property
    def api_pid(self):
        return self._processes["kube-apiserver"].pid

    def request(self, method, path, body=None, content_type="application/json"):
        """One request as admin. Returns the status, and the body as data if it is JSON."""
        connection = getattr(self._threads, "connection", None)
        if connection is None:
            connection = http.client.HTTPSConnection(HOST, self.port, context=self._tls, timeout=PATIENCE)
            self._threads.connection = connection
            self._connections.append(connection)
        elif time.monotonic() - self._threads.used_at > 30:
            connection.close()  # the server drops idle connections; the next request opens a new one
        self._threads.used_at = time.monotonic()
        headers = {"Authorization": f"Bearer {self.tokens['admin']}", "Content-Type": content_type}
        try:
            connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = connection.getresponse()
            answer = response.read()
        except BaseException:
            connection.close()
            raise
        return response.status, json.loads(answer) if answer.startswith(b"{") else answer.decode()

    def get(self, path):
        return self._expect("GET", path)

    def create(self, path, body):
        return self._expect("POST", f"{path}?fieldManager=kube-lab", body)

    def patch(self, path, body):
        return self._expect("PATCH", f"{path}?fieldManager=kube-lab", body, "application/merge-patch+json")

    def delete(self, path):
        return self._expect("DELETE", path, {"gracePeriodSeconds": 0})

    def namespace(self):
        """Create a namespace for one test, and return its name."""
        return self.create("/api/v1/namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]

    def define(self, plural, group, kind, *, namespaced=True, short_names=(), version="v1"):
        """Create a custom resource that takes any fields, and wait until it is served."""
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced" if namespaced else "Cluster",
            "names": {"plural": plural, "kind": kind, "shortNames": list(short_names)},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        self.create(DEFINITIONS, {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
        self.wait_for(f"/apis/{group}/{version}/{plural}")

    def wait_for(self, path, status=200):
        deadline = time.monotonic() + PATIENCE
        while (answer := self.request("GET", path))[0] != status:
            if time.monotonic() > deadline:
                raise LabError(f"GET {path} still gives {answer}")
            time.sleep(0.02)

    def seed(self, count):
        """Create the Pods `make_pod(0)` to `make_pod(count - 1)`, in the namespaces ns-00 to ns-19."""

        def create_pod(index):
            pod = make_pod(index)
            self.create(f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods", pod)

        for number in range(SEEDED_NAMESPACES):
            self.request("POST", "/api/v1/namespaces", {"metadata": {"name": f"ns-{number:02}"}})
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(create_pod, range(count)))

    def write_kubeconfig(self, path, *, user=None, cluster=None):
        """Write a kubeconfig. `user` replaces admin's credentials, and `cluster` adds to the cluster's settings."""
        trust = {"server": self.url, "certificate-authority-data": base64.b64encode(self.ca.cert_pem.bytes()).decode()}
        users = {name: {"token": token} for name, token in self.tokens.items()} | ({"admin": user} if user else {})
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "admin",
            "clusters": [{"name": "lab", "cluster": trust | (cluster or {})}],
            "users": [{"name": name, "user": credentials} for name, credentials in users.items()],
            "contexts": [{"name": name, "context": {"cluster": "lab", "user": name}} for name in users],
        }
        path.write_text(json.dumps(config, indent=2) + "\n")
        return path

    def start_etcd(self):
        client, peer = (f"http://{HOST}:{port}" for port in (self._etcd_port, self._peer_port))
        flags = [
            "--name=lab",
            "--data-dir=etcd-data",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=lab={peer}",
            f"--unsafe-no-fsync={self._thrifty}",
        ]
        self._start("etcd", flags, lambda: self._ask_etcd("GET", "/health") == 200)

    def stop_etcd(self):
        self._stop("etcd", kill=True)

    def start_api(self, *extra_flags):
        flags = [
            f"--etcd-servers=http://{HOST}:{self._etcd_port}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--external-hostname={HOST}",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",  # only allocated from, never dialled
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=ServiceAccount",  # nothing creates the default accounts
            "--shutdown-watch-termination-grace-period=2s",  # else open watches delay SIGTERM
            "--profiling=false",
        ]

        def is_ready():
            return all(self.request("GET", path)[0] == 200 for path in ("/readyz", "/api/v1/namespaces/default"))

        self._start("kube-apiserver", [*flags, *extra_flags], is_ready)

    def stop_api(self, *, kill=True):
        """Stop the API server, by SIGKILL unless told otherwise. etcd keeps the data."""
        self._stop("kube-apiserver", kill)
        self._disconnect()

    def restart_api(self, *extra_flags):
        self.stop_api()
        self.start_api(*extra_flags)

    def revive(self):
        """Start whatever is not running."""
        for name, start in (("etcd", self.start_etcd), ("kube-apiserver", self.start_api)):
            if name not in self._processes:
                start()

    @contextlib.contextmanager
    def workloads(self, scheduler):
        """Run the controllers of Deployments, and a scheduler for the Pods that name it. Neither listens on a port."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig)},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": scheduler}],
        }
        (self.directory / "scheduler.json").write_text(json.dumps(config))
        with (
            self._controllers("deployment,replicaset,garbagecollector"),
            self._beside("kube-scheduler", "--config=scheduler.json"),
        ):
            yield

    def collecting(self):
        """Run the controllers that delete what has lost its owner or its namespace. Define custom resources first."""
        return self._controllers("garbagecollector,namespace")

    def _controllers(self, names):
        flags = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", f"--controllers={names}"
        return self._beside("kube-controller-manager", *flags)

    @contextlib.contextmanager
    def _beside(self, name, *flags):
        self._start(name, [*flags, "--secure-port=0"], lambda: True)
        try:
            yield
        finally:
            self._stop(name, kill=True)

    def rotate_admin_token(self):
        """Return the token that replaces admin's. Restart the API server next."""
        self.tokens["admin"] = secrets.token_hex(16)
        self._write_tokens()
        return self.tokens["admin"]

    def compact(self, version):
        """Make etcd forget its history before a resource version."""
        if (status := self._ask_etcd("POST", "/v3/kv/compaction", json.dumps({"revision": version}))) != 200:
            raise LabError(f"etcd answered the compaction with {status}")

    def _expect(self, method, path, *body):
        status, answer = self.request(method, path, *body)
        if status >= 300:
            raise LabError(f"{method} {path}: {status} {answer}")
        return answer

    def _ask_etcd(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(HOST, self._etcd_port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body)
            return connection.getresponse().status

    def _disconnect(self):
        for connection in self._connections:
            connection.close()

    def _write_credentials(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        self.ca.cert_pem.write_to_path(self.ca_file)
        self.ca.issue_cert(HOST, "kube.test").private_key_and_cert_chain_pem.write_to_path(
            self.directory / "server.pem"
        )
        trustme.CA().private_key_pem.write_to_path(self.directory / "accounts.key")
        self._write_tokens()
        self._tls = ssl.create_default_context(cafile=self.ca_file)

    def _write_tokens(self):
        users = f"{self.tokens['admin']},admin,1,system:masters\n{self.tokens['nobody']},nobody,2\n"
        (self.directory / "tokens.csv").write_text(users)
        self.write_kubeconfig(self.kubeconfig)

    def _start(self, name, flags, is_ready):
        if not (program := find_tool(name)):
            raise LabError(f"{name} is not installed: {HOW_TO_INSTALL}")
        log_path = self.directory / f"{name}.log"
        with log_path.open("ab") as log:
            process = self._processes[name] = subprocess.Popen(
                [program, *flags],
                cwd=self.directory,
                env={"GOGC": "300"} if self._thrifty else {},  # no proxy, ETCD_* or in-cluster settings
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._guard.pid,
            )
        deadline = time.monotonic() + PATIENCE
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if is_ready():
                    return
            time.sleep(0.05)
        self._stop(name, kill=True)
        raise LabError(f"{name} did not become ready. The end of its log:\n{log_path.read_text()[-1500:]}")

    def _stop(self, name, kill):
        if process := self._processes.pop(name, None):
            process.kill() if kill else process.terminate()
            process.wait(PATIENCE)


def pod_path(index):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**make_pod(index)["metadata"])


def make_pod(index):
    app = f"app-{index % 200:03}"
    revision = hashlib.sha256(app.encode()).hexdigest()[:10]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{app}-{revision}-{index:06}",
            "namespace": f"ns-{index % SEEDED_NAMESPACES:02}",
            "labels": {
                "app": app,
                "tier": ("web", "api", "worker")[index % 3],
                "shard": str(index % 16),
                "pod-template-hash": revision,
            },
            "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
        },
        "spec": {
            "nodeName": f"node-{index % 97:03}",
            "containers": [
                {
                    "name": "app",
                    "image": f"registry.example/{app}:1.{index % 7}.0",
                    "ports": [{"name": "http", "containerPort": 8080}],
                    "env": [
                        {"name": "LOG_LEVEL", "value": "info"},
                        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                    ],
                    "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
                    "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
                    "volumeMounts": [{"name": "config", "mountPath": "/etc/app", "readOnly": True}],
                },
                {
                    "name": "metrics",
                    "image": "registry.example/exporter:0.14.2",
                    "args": ["--listen=:9090"],
                    "ports": [{"name": "metrics", "containerPort": 9090}],
                    "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
                },
            ],
            "volumes": [{"name": "config", "configMap": {"name": f"{app}-config"}}],
        },
    }
