"""`FakeKubernetes`, and the calls by which a test arranges and inspects a cluster."""

from __future__ import annotations

import abc
import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self
from urllib.parse import urlencode

import msgspec
import trio

from cachewatch.base import PathLike, load_yaml, read_small_file, suggest
from cachewatch.kubernetes import api, manifest_of, type_of
from cachewatch.server.kubernetes import parse_call

from ._connection import ADDRESS, Connection, Injected, KubernetesFaults, Request, call_in
from ._server import Server, Watch
from ._types import Json, NotModelled
from ._writes import APPLY, JSON_PATCH, MERGE

_MANAGER = "test"


class ClusterCalls(abc.ABC):
    """These calls need only the API, so the project's own tests make them of a real server too."""

    namespace: str

    @abc.abstractmethod
    def request(self, method: str, path: str, body: Any = None, content_type: str = api.JSON) -> tuple[int, Any]: ...

    @abc.abstractmethod
    def _served(self) -> Iterable[api.Resource]: ...

    def load(self, *paths: PathLike) -> None:
        """Apply every document of these YAML or JSON files, or of those in these directories, in order."""
        for path in map(Path, paths):
            if path.is_dir():
                self.load(*sorted(each for each in path.iterdir() if each.suffix in (".yaml", ".yml", ".json")))
                continue
            try:
                text = read_small_file(path, "manifests", mebibytes=64, what=str(path))
                for document in _documents(text):
                    for each in document["items"] if document.get("kind") == "List" else [document]:
                        self.apply(each)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from None

    def create(self, manifest: object) -> Json:
        """Create an object, from a mapping, YAML or an instance of a class, and return it as stored."""
        return self._send("POST", manifest)

    def apply(self, manifest: object, *, manager: str = _MANAGER, force: bool = False) -> Json:
        """Create or change an object by server-side apply. `force` takes fields that another manager owns."""
        return self._send("PATCH", manifest, None, APPLY, fieldManager=manager, force="true" if force else "")

    def update(self, manifest: object, *, subresource: str | None = None) -> Json:
        """Replace an object, or with `subresource="status"` its status."""
        return self._send("PUT", manifest, subresource)

    def patch(
        self,
        resource: str | type,
        name: str,
        patch: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        namespace: str | None = None,
        subresource: str | None = None,
    ) -> Json:
        """Change an object by a merge patch, which is a mapping, or by a JSON patch, which is a list."""
        path = self._resource(resource).path(namespace or self.namespace, name, subresource)
        return self._call(
            "PATCH", path, patch, MERGE if isinstance(patch, Mapping) else JSON_PATCH, fieldManager=_MANAGER
        )

    def get(self, resource: str | type, name: str, *, namespace: str | None = None) -> Json | None:
        """The object, or None if there is none."""
        try:
            return self._call("GET", self._resource(resource).path(namespace or self.namespace, name))
        except api.NotFound:
            return None

    def list(
        self, resource: str | type, *, namespace: str | None = None, labels: str = "", fields: str = ""
    ) -> builtins.list[Json]:
        """The objects that pass these selectors, in one namespace or by default in all."""
        found = self._resource(resource)
        items = self._call("GET", found.path(namespace), labelSelector=labels, fieldSelector=fields)["items"]
        return [{"apiVersion": found.api_version, "kind": found.kind, **each} for each in items]

    def delete(
        self,
        resource: str | type,
        name: str,
        *,
        namespace: str | None = None,
        propagation: str = "Background",
        grace_period: int | None = None,
    ) -> None:
        """Delete an object. `propagation` may also be `"Foreground"` or `"Orphan"`.

        Finalizers hold it back. So does a Pod's node, until a deletion with `grace_period=0`, as a kubelet sends.
        """
        options = {"propagationPolicy": propagation, "gracePeriodSeconds": grace_period}
        self._call("DELETE", self._resource(resource).path(namespace or self.namespace, name), options)

    def _resource(self, name: str | type) -> api.Resource:
        if isinstance(name, type):
            return self._of_kind(*type_of(name))
        served = [*self._served()]
        if found := api.find_resource(name, served):
            return found
        hint = suggest(name, [each.plural for each in served]) or "; load its definition first"
        raise LookupError(f'the cluster has no resource "{name}"{hint}')

    def _of_kind(self, kind: str, api_version: str) -> api.Resource:
        group, _, version = api_version.rpartition("/")
        return self._resource(f"{kind}.{version}.{group}")

    def _send(
        self,
        method: str,
        manifest: object,
        subresource: str | None = None,
        content_type: str = api.JSON,
        **query: str,
    ) -> Json:
        body, *others = _documents(manifest) or [{}] if isinstance(manifest, str) else [manifest_of(manifest)]
        metadata = body.get("metadata") or {}
        if others or not (body.get("apiVersion") and body.get("kind") and (method == "POST" or metadata.get("name"))):
            raise ValueError("expected one object, with apiVersion, kind and metadata.name")
        resource = self._of_kind(body["kind"], body["apiVersion"])
        path = resource.path(
            metadata.get("namespace") or self.namespace, None if method == "POST" else metadata["name"], subresource
        )
        return self._call(method, path, body, content_type, **{"fieldManager": _MANAGER, **query})

    def _call(self, method: str, path: str, body: Any = None, content_type: str = api.JSON, /, **query: str) -> Json:
        given = urlencode({name: value for name, value in query.items() if value})
        code, answer = self.request(method, f"{path}?{given}", body, content_type)
        if code >= 300:
            raise api.refusal(f"{method} {path}", msgspec.json.encode(answer), code)
        return answer  # type: ignore[no-any-return]


def _documents(text: str) -> list[Json]:
    documents: list[Json] = load_yaml(text, strict=True, every=True)
    if not all(isinstance(each, dict) for each in documents):
        raise ValueError("expected YAML in which each document is an object")
    return documents


class FakeKubernetes(ClusterCalls):
    """A Kubernetes API server in memory, with no socket, thread or delay. It needs `cachewatch[testing]`.

    Use it in `async with`, or in `with` from any kind of test, and give the program its `kubeconfig`. The test's own
    calls are synchronous and work from any thread. They take a class or any name that kubectl takes, give dicts,
    and raise a `FeedError` with the HTTP `code` if the server refuses.

    It models discovery, lists and watches with selectors, creation, updates, merge and JSON patches, server-side apply,
    generations, versions, finalizers, and the subresources `status`, `scale` and `eviction`. Custom resources are
    pruned, defaulted and validated by their definitions. What loses its owners, namespace or definition is collected
    at once. No other controller runs: a Deployment makes no Pods, and a status is the test's to set.

    The built-in kinds are ConfigMap, Secret, Service, ServiceAccount, Pod, Node, Namespace, PersistentVolumeClaim,
    core Event, Lease, Deployment, StatefulSet, DaemonSet, ReplicaSet, Job, CronJob, Ingress, NetworkPolicy,
    PodDisruptionBudget, and the roles and their bindings. Each has its real schema, its usual defaults, and the checks
    of names, ranges, and fields that exclude or need each other. A real server has a few more, knows which addresses
    and node ports are taken, runs admission, and leaves out rarer fields that are false, 0 or empty. Everyone has every
    right, no OpenAPI is served, and timestamps are by the real clock.

    Anything else raises `NotModelled` in the test, even if the program swallows the error: other kinds, subresources
    and parameters, rare fields with rules of their own (such as a Job's `podFailurePolicy`), strategic merge patches,
    dry runs, conversion between versions, and CEL rules that need Kubernetes' own functions or types.

    Args:
        *manifests: Files or directories to `load`, such as CustomResourceDefinitions.
        namespace: The namespace of the kubeconfig's context, and of calls that name none. It is created.

    Attributes:
        namespace: That namespace.
        faults: Errors, conflicts, lost answers, stalls, dropped watches, expired versions and outages.
    """

    def __init__(self, *manifests: PathLike, namespace: str = "default") -> None:
        injected = Injected()
        self._server = Server(injected.bell.ring)
        self._connection = Connection(self._server, injected, self._broke)
        self._failure: NotModelled | None = None
        self._is_open = False
        self._block: tuple[trio.lowlevel.TrioToken, trio.CancelScope] | None = None
        self.namespace = namespace
        self.faults = KubernetesFaults(self._server, injected, lambda name: self._resource(name).name)
        for name in dict.fromkeys(("default", "kube-node-lease", "kube-public", "kube-system", namespace)):
            self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        self.load(*manifests)

    @property
    def kubeconfig(self) -> os.PathLike[str]:
        """What to give a source or a store as its `kubeconfig`. It is no file, so other clients can't use it."""
        if not self._is_open:
            raise RuntimeError("use FakeKubernetes in `with` or `async with`, whose end reports what it doesn't model")
        return api.InMemory(ADDRESS, self.namespace, self._connection)

    @property
    def version(self) -> int:
        """The cluster's resourceVersion. It rises with each write that changes something."""
        return self._server.storage.version

    @property
    def requests(self) -> Sequence[Request]:
        """The program's last 100,000 requests for objects, oldest first.

        Each has a `verb`, `resource`, `namespace`, `name`, `subresource`, and a `code` that is 0 if it got no answer.
        """
        return tuple(self._connection.requests)

    def request(self, method: str, path: str, body: Any = None, content_type: str = api.JSON) -> tuple[int, Any]:
        """Send any request but a watch. Return the HTTP status, and the answer as plain data."""
        self.check()
        path, _, query = path.partition("?")
        content = b"" if body is None else msgspec.json.encode(body)
        try:
            code, answer = self._server.answer(parse_call("", method, path, query), content, content_type, api.JSON)
        except NotModelled as error:
            raise NotModelled(f"FakeKubernetes does not model {error}, in {method} {path}") from None
        if isinstance(answer, Watch):
            raise ValueError("a watch has no one answer: open a cache on the kubeconfig")
        return code, msgspec.json.decode(msgspec.json.encode(answer))

    def check(self) -> None:
        """Raise `NotModelled` if the program has asked for such a thing. Every call and the end of `with` do this."""
        if self._failure:
            raise self._failure

    def __enter__(self) -> Self:
        self._is_open = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_open = False
        if error is not self._failure:
            self.check()

    async def __aenter__(self) -> Self:
        """As `with`. Under Trio, it also ends the block as soon as there is something to report."""
        if trio.lowlevel.in_trio_task():
            self._block = trio.lowlevel.current_trio_token(), trio.CancelScope().__enter__()
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block, self._block = self._block, None
        try:
            if block:
                block[1].__exit__(kind, error, traceback)
        finally:
            self.__exit__(kind, error, traceback)

    def _served(self) -> Iterable[api.Resource]:
        return [each.resource for each in self._server.storage.types]

    def _broke(self, error: Exception, request: str) -> None:
        if self._failure is None:
            what = error if isinstance(error, NotModelled) else f"something ({error!r})"
            self._failure = NotModelled(f"FakeKubernetes does not model {what}, in the program's {request}")
            self._failure.__cause__ = error
        if block := self._block:
            call_in(block[0], block[1].cancel)
