"""The API client that feeds, the store and the write helpers share. Not part of the public API."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, TypeAlias

import msgspec
import trio

from cachewatch.base import FeedError, NeedsAttention, printable
from cachewatch.net import NetworkError, Response, StreamedResponse

from ._answers import APIError, Unreachable, refusal
from ._connection import ClusterConnection
from ._credentials import Credential
from ._discovery import Discovery, Resource
from ._kubeconfig import Paths, load_access

Verb: TypeAlias = Literal["get", "list", "create", "update", "patch", "json-patch", "apply", "delete"]
Params: TypeAlias = Mapping[str, str | int | None]

JSON = "application/json"
TIMEOUT = 60
#: A page of 500 objects, each of the largest size that etcd takes.
MAX_ANSWER_SIZE = 2**30

_VERBS = {
    "get": ("GET", JSON),
    "list": ("GET", JSON),
    "create": ("POST", JSON),
    "update": ("PUT", JSON),
    "patch": ("PATCH", "application/merge-patch+json"),
    "json-patch": ("PATCH", "application/json-patch+json"),
    "apply": ("PATCH", "application/apply-patch+yaml"),
    "delete": ("DELETE", JSON),
}


class Client(trio.abc.AsyncResource):
    """One cluster, for any number of tasks. Making one reads the kubeconfig and contacts nothing.

    A request raises `APIError` (by subclass where there is one), `Unreachable`, or `NeedsAttention` for credentials
    that can't be had. It is sent again only if the server wants another credential, and there is one.
    """

    def __init__(self, kubeconfig: Paths | None = None, context: str | None = None) -> None:
        self.session = ClusterConnection(load_access(kubeconfig, context))
        self.discovery = Discovery(self.fetch)

    @property
    def namespace(self) -> str:
        """That of the context, or of the Pod."""
        return self.session.access.namespace

    async def resource(self, name: str) -> Resource:
        """Look up any name that kubectl takes, or raise `UnknownResource`. Known names cost no request."""
        return await self.discovery.find(name)

    async def call(
        self,
        verb: Verb,
        resource: Resource,
        namespace: str | None = None,
        name: str | None = None,
        *,
        subresource: str | None = None,
        body: Any = None,
        params: Params | None = None,
        timeout: float = TIMEOUT,
    ) -> Any:
        """Send one request, and return its answer as plain data. `body` is plain data or JSON bytes."""
        method, content_type = _VERBS[verb]
        if name is None and verb not in ("list", "create"):  # else `delete` would empty the collection
            raise ValueError(f"{verb} needs a name")
        action = describe_action(verb, resource, namespace, name)
        path = resource.path(namespace, name, subresource)
        content = body if isinstance(body, bytes | None) else msgspec.json.encode(body)
        headers = {"Accept": JSON, "Content-Type": content_type}
        if method not in ("GET", "DELETE"):
            params = {"fieldManager": "cachewatch", **(params or {})}
        fetch: Callable[..., Awaitable[Response]] = self.fetch if verb == "list" else self._exchange
        answer = await fetch(action, path, headers, method, params, content, timeout=timeout)
        try:
            return msgspec.json.decode(answer.body)
        except ValueError:
            raise APIError(f"cannot {action}: the answer is not JSON", answer.status) from None

    @asynccontextmanager
    async def stream(
        self,
        action: str,
        path: str,
        headers: Mapping[str, str],
        method: str = "GET",
        params: Params | None = None,
        content: bytes | None = None,
        *,
        limit: trio.CancelScope | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        """Give a successful answer as it arrives. Errors start "cannot ACTION".

        The deadline is the caller's. If that is `limit`, it stands still while someone signs in.
        """
        try:
            for may_retry in (True, False):
                with _paused(limit):
                    http, credential = await self.session.current()
                signed = self._signed(headers, credential)
                async with http.stream(
                    method, path, timeout=math.inf, params=params or {}, headers=signed, content=content
                ) as response:
                    if response.status < 300 or response.status == 304:
                        yield response
                        return
                    error = refusal(action, await _explanation(response), response.status, response.headers)
                with _paused(limit):
                    await self._raise_unless_curable(error, credential, may_retry)
        except NetworkError as failure:
            raise await self._unreachable(action, failure, credential) from failure

    async def aclose(self) -> None:
        await self.session.aclose()

    async def fetch(
        self, action: str, path: str, headers: Mapping[str, str], *rest: Any, timeout: float = TIMEOUT
    ) -> Response:
        """As `stream`, but whole and within `timeout`."""
        with trio.move_on_after(timeout) as limit:
            async with self.stream(action, path, headers, *rest, limit=limit) as response:
                return Response(response.status, response.headers, await response.read(MAX_ANSWER_SIZE))
        raise Unreachable(f"cannot {action}: no answer within {timeout:g} s")

    async def _exchange(
        self,
        action: str,
        path: str,
        headers: Mapping[str, str],
        method: str,
        params: Params | None,
        content: bytes | None,
        timeout: float,
    ) -> Response:
        """As `fetch`, but much cheaper, for an answer of one object."""
        for may_retry in (True, False):
            http, credential = await self.session.current()
            try:
                with trio.move_on_after(timeout) as limit:
                    signed = self._signed(headers, credential)
                    answer = await http.exchange(method, path, params or {}, signed, content, MAX_ANSWER_SIZE)
            except NetworkError as failure:
                raise await self._unreachable(action, failure, credential) from failure
            if limit.cancelled_caught:
                break
            if answer.status < 300:
                return answer
            if answer.status in (307, 308) or (answer.status < 400 and method == "GET"):  # `fetch` follows redirects
                return await self.fetch(action, path, headers, method, params, content, timeout=timeout)
            error = refusal(action, answer.body, answer.status, answer.headers)
            await self._raise_unless_curable(error, credential, may_retry)
        raise Unreachable(f"cannot {action}: no answer within {timeout:g} s")

    def _signed(self, headers: Mapping[str, str], credential: Credential) -> Mapping[str, str]:
        return {**headers, "Authorization": credential.authorization} if credential.authorization else headers

    async def _raise_unless_curable(self, error: APIError, credential: Credential, may_retry: bool) -> None:
        if error.code == 403:
            self.session.reread_soon()  # the remedy may be another token
        # A cluster that lets the anonymous in asks for credentials with a 403.
        is_anonymous = error.code == 403 and not credential.authorization and '"system:anonymous"' in str(error)
        wants_credentials = error.code == 401 or (is_anonymous and not self.session.access.cluster.is_tls)
        if not (wants_credentials and may_retry and await self.session.refused(credential)):
            if error.code in (401, 403) and not credential.authorization and (cause := self.session.why_anonymous):
                error.args = (f"{error} ({printable(cause)})",)
            raise error

    async def _unreachable(self, action: str, failure: NetworkError, credential: Credential) -> FeedError:
        if failure.untrusted:
            self.session.reread_soon()
            return NeedsAttention(f"cannot {action}: {failure}")
        if failure.rejected:
            await self.session.refused(credential)
        return Unreachable(f"cannot {action}: {failure}")


def describe_action(verb: str, resource: Resource, namespace: str | None = None, name: str | None = None) -> str:
    place = f"in {namespace}" if namespace and resource.namespaced else None
    return " ".join(filter(None, [verb, resource.name, name, place]))


@contextmanager
def _paused(limit: trio.CancelScope | None) -> Iterator[None]:
    limit = limit or trio.CancelScope()
    left, limit.deadline = limit.deadline - trio.current_time(), math.inf
    try:
        yield
    finally:
        limit.deadline = trio.current_time() + left


async def _explanation(response: StreamedResponse) -> bytes:
    """The body of a refusal. Its status is worth reporting even if this is cut or huge."""
    try:
        return await response.read(2**20)
    except NetworkError:
        return b""
