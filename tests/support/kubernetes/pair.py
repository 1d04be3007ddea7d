"""A real API server and a daemon that serves a copy of it, to be asked the same questions."""

import contextlib
import http.client
import json
import ssl
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from tests.support.daemon import Answer, Daemon
from tests.support.waiting import PATIENCE, eventually

TOKEN = "only-for-this-comparison"
WIDGET_GROUP = "compared.example.com"


class Side:
    """One server of the Kubernetes API. Both have a certificate from the lab's authority."""

    def __init__(self, lab, url, token, kubeconfig):
        self._tls, self._token, self._url = ssl.create_default_context(cafile=lab.ca_file), token, urlsplit(url)
        self.url = url
        self.kubeconfig = lab.write_kubeconfig(kubeconfig, user={"token": token}, cluster={"server": url})

    @contextlib.contextmanager
    def connect(self):
        """Give a function that makes requests on one connection, and returns each response unread."""

        def ask(path, headers=None, **query):
            headers = {"Authorization": f"Bearer {self._token}", **(headers or {})}
            connection.request("GET", f"{self._url.path}{path}?{urlencode(query)}", headers=headers)
            return connection.getresponse()

        connection = http.client.HTTPSConnection(self._url.netloc, timeout=PATIENCE, context=self._tls)
        with contextlib.closing(connection):
            yield ask

    def get(self, path, headers=None, **query):
        with self.connect() as ask, ask(path, headers, **query) as response:
            return Answer(response.status, response.headers, response.read())

    @contextlib.contextmanager
    def watch(self, path, headers=None, **query):
        """Give the events of a watch, and then hang up."""
        with self.connect() as ask, ask(path, headers, watch=1, **query) as response:
            assert response.status == 200, response.read()
            yield map(json.loads, response)


class Pair(NamedTuple):
    real: Side
    ours: Side
    daemon: Daemon

    @property
    def sides(self):
        return self.real, self.ours

    def settle(self, path, **query):
        """Wait until the daemon, and the API server's own cache, list the versions that are stored."""

        def versions(side, **more):
            items = side.get(path, **query, **more).json().get("items")
            return items and sorted(item["metadata"]["resourceVersion"] for item in items)

        stored = versions(self.real)
        eventually(
            lambda: versions(self.ours) == versions(self.real, resourceVersion=0) == stored,
            lambda: f"{path} gives {self.ours.get(path, **query).text:.500}\n{self.daemon.log}",
        )


@contextlib.contextmanager
def open_pair(lab, directory, resources):
    lab.ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "daemon.pem")
    (directory / "token").write_text(TOKEN)
    (directory / "pair.toml").write_text(f"""
        tls_cert_file = "daemon.pem"
        token_file = "token"
        [sources.cluster]
        type = "kubernetes"
        kubeconfig = "{lab.kubeconfig}"
        resources = {json.dumps(resources)}
        keep_managed_fields = true  # so that whole answers can be compared
    """)
    with Daemon(directory / "pair.toml", token=TOKEN, tls=ssl.create_default_context(cafile=lab.ca_file)) as daemon:
        daemon.wait_ready()
        real = Side(lab, lab.url, lab.tokens["admin"], directory / "real.kubeconfig")
        yield Pair(real, Side(lab, f"{daemon.url}/k8s/cluster", TOKEN, directory / "ours.kubeconfig"), daemon)
