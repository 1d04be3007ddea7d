"""A source with `delegate = true`: the cluster says who may read the cache, and answers what the cache cannot."""

import contextlib
import functools
import hashlib
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeAlias
from urllib.parse import quote, unquote
from weakref import WeakKeyDictionary

import attrs
import msgspec
import trio

from cachewatch.base import FeedError
from cachewatch.cache import FeedState
from cachewatch.kubernetes import has_passed, version_number
from cachewatch.kubernetes.api import APIError, Client, refusal
from cachewatch.net import HTTPClient, NetworkError, StreamedResponse
from cachewatch.pipeline import Engine
from cachewatch.tasks import open_background

from .._routing import JSON, HTTPError, Request, Response, Send, Stream
from ._call import MAX_BODY_SIZE, READS, Call, StatusError, Unanswerable, read_start
from ._watch import RECHECK_INTERVAL, Recheck

#: Answers from the cache.
Answer: TypeAlias = Callable[[Request, Call, Recheck], Awaitable[Response]]

#: Seconds from when a review is asked for. A watch looks once a second, so no verdict is acted on after 10 s.
REMEMBERED = 8
MAX_REVIEWS = 10_000
#: Seconds for the daemon's own questions to the cluster.
_PATIENCE = 5
_REVIEW = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
#: `cachewatch kubeconfig` knows a delegating source by it.
_CHALLENGE = [("WWW-Authenticate", 'Bearer realm="cluster"')]
_SMALL_BODY, _LARGE_BODIES_AT_ONCE = 64 * 1024, 16
#: Seconds after a write for which reads wait for it to reach the cache, rather than be forwarded.
_USUAL_LAG = 0.25
#: For the head of an answer. The API server gives up on a request after 60 s.
_ANSWER_TIME = 70
_MAX_WHOLE_ANSWER = 16 * 2**20

# Only named headers pass, so none that is meant for one hop, and no cookie or front proxy's claim of who is calling.
_ASKED = re.compile(r"accept|content-(type|encoding)|user-agent|if-none-match|audit-id|(impersonate|kubectl)-.+")
_ANSWERED = ("Content-Encoding", "Warning", "Retry-After", "ETag", "Vary", "Audit-Id")
_SEPARATORS = re.compile(r"[/\\;]")
_STATUSES = frozenset(HTTPStatus) - {*range(300, 304), *range(305, 400)}


class Delegation:
    def __init__(self, client: Client, engine: Engine, answer: Answer, counts: Counter[tuple[str, str, str]]) -> None:
        """`counts` is by metric, source and label."""
        self._client = client
        self._answer = answer
        self._counts = counts
        self._reviews = _Reviews(client, counts)
        self._writes = _Writes(client, engine)
        self._large_bodies = trio.Semaphore(_LARGE_BODIES_AT_ONCE)

    async def handle(self, request: Request, call: Call) -> Response:
        token, target = _cluster_token(request), _target_of(call)
        if request.header("upgrade"):
            problem = "cachewatch does not upgrade connections: for exec, attach, cp or port-forward"
            raise StatusError(405, f"{problem}, use the cluster's own address")

        async def recheck() -> None:
            if not await self._reviews.allows(token, call):
                raise StatusError(403, f"{call.kind_name} is forbidden: the cluster no longer lets you watch it")

        # The cluster judges impersonation, and words its own refusals.
        is_allowed = (
            call.verb in READS
            and bool(call.resource and not call.subresource)
            and not request.impersonates
            and await self._reviews.allows(token, call)
        )
        if is_allowed and (response := await self._from_cache(request, call, recheck)):
            return response
        self._counts["forwarded", call.source, call.verb if call.verb in READS else "other"] += 1
        if request.method not in ("GET", "HEAD"):
            return await self._write(request, call, target, token)
        response = await _forward(self._client.session.without_credentials(), request, target, token)
        if is_allowed and call.verb == "watch" and response.stream:
            response.stream = _while_allowed(response.stream, recheck)
        return response

    async def _from_cache(self, request: Request, call: Call, recheck: Recheck) -> Response | None:
        start = None
        try:
            start = read_start(call)
            if start.match == "exact" or await self._writes.are_cached(call):
                return await self._answer(request, call, recheck)
        except Unanswerable:
            if start and start.after:  # the cluster could not go on from a page of ours
                raise
        return None

    async def _write(self, request: Request, call: Call, target: str, token: str) -> Response:
        # Other answers may be long, or have no version of the object.
        tells_version = call.verb in ("create", "update", "patch") and call.subresource in ("", "status", "scale")
        is_large = request.header("transfer-encoding") or int(request.header("content-length") or 0) > _SMALL_BODY
        if is_large:  # whatever the verdict, it proves the token, so that strangers can't fill memory or the queue
            await self._reviews.allows(token, call)
        async with self._large_bodies if is_large else contextlib.nullcontext():
            http = self._client.session.without_credentials()
            response = await _forward(http, request, target, token, whole=tells_version)
        if response.status < 300:
            await self._writes.note(call, _version_written(response.body))
        return response


def _cluster_token(request: Request) -> str:
    if request.has_own_token:
        raise StatusError(401, "this source takes your token for the cluster, not one of the daemon's", _CHALLENGE)
    if not (token := request.token) or not (token.isascii() and token.isprintable()):
        message = "send your token for the cluster, in the header 'Authorization: Bearer TOKEN'"
        raise StatusError(401, message, _CHALLENGE)
    return token


def _while_allowed(stream: Stream, recheck: Recheck) -> Stream:
    """The API server would let a watch outlive the right to it. It is cut, as it may be halfway through an event."""

    async def keep_checking() -> None:
        try:
            while True:
                await trio.sleep(RECHECK_INTERVAL)
                await recheck()
        except StatusError as error:
            raise HTTPError(error.code, "forbidden", str(error)) from None

    async def checked(send: Send) -> None:
        async with open_background() as nursery:
            nursery.start_soon(keep_checking)
            await stream(send)

    return checked


@attrs.define
class _Verdict:
    allowed: bool = False
    until: float = -math.inf
    asking: trio.Lock = attrs.Factory(trio.Lock)


class _Decision(msgspec.Struct):
    allowed: bool


class _Review(msgspec.Struct):
    status: _Decision


class _Reviews:
    """Callers review themselves, which any user may, so the daemon needs no right for it."""

    def __init__(self, client: Client, counts: Counter[tuple[str, str, str]]) -> None:
        self._client = client
        self._counts = counts
        self._verdicts: OrderedDict[bytes, _Verdict] = OrderedDict()

    async def allows(self, token: str, call: Call) -> bool:
        """Raises `StatusError` if the token is not valid, or the cluster does not say."""
        names = ("verb", "group", "version", "resource", "namespace", "name")
        spec = {"resourceAttributes": {name: getattr(call, name) for name in names}}
        question = msgspec.json.encode({**_REVIEW, "spec": spec})
        verdict = self._verdict_for(hashlib.sha256(b"%b\n%b" % (token.encode(), question)).digest())
        if trio.current_time() < verdict.until:
            return verdict.allowed
        outcome = None
        try:
            with trio.fail_after(_PATIENCE):
                async with verdict.asking:  # a herd asks once
                    if (now := trio.current_time()) >= verdict.until:
                        verdict.allowed, verdict.until = await self._ask(token, question), now + REMEMBERED
                        outcome = "allowed" if verdict.allowed else "denied"
            return verdict.allowed
        except (APIError, NetworkError, trio.TooSlowError, ValueError) as error:
            if isinstance(error, APIError) and error.code == 401:
                outcome = "unauthorized"
                raise StatusError(401, "Unauthorized", _CHALLENGE) from None
            outcome, cause = "failed", str(error) or f"no answer within {_PATIENCE} s"
            raise StatusError(503, f"the cluster did not say whether you may do this: {cause}") from None
        finally:
            if outcome:
                self._counts["reviews", call.source, outcome] += 1

    def _verdict_for(self, key: bytes) -> _Verdict:
        verdict = self._verdicts[key] = self._verdicts.pop(key, _Verdict())
        if len(self._verdicts) > MAX_REVIEWS:
            self._verdicts.popitem(last=False)
        return verdict

    async def _ask(self, token: str, question: bytes) -> bool:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": JSON, "Accept": JSON}
        answer = await self._client.session.without_credentials().request(
            "POST", _REVIEWS, headers=headers, content=question, max_size=2**20
        )
        if answer.status >= 300:
            raise refusal("review access", answer.body, answer.status)
        return msgspec.json.decode(answer.body, type=_Review).status.allowed


@attrs.define
class _Goal:
    """What a feed must reach to have every forwarded write."""

    written_at: float = 0.0
    version: int = 0
    #: How many writes gave no version, and how many of those `version` is known to cover.
    unnumbered: int = 0
    covered: int = 0

    def is_reached_by(self, feed: FeedState) -> bool:
        return has_passed(feed, self.version if self.covered == self.unnumbered else math.inf, self.written_at)


class _Writes:
    """Kept by feed and not by caller, whose next request may well have another token."""

    def __init__(self, client: Client, engine: Engine) -> None:
        self._client = client
        self._engine = engine
        self._goals: WeakKeyDictionary[FeedState, _Goal] = WeakKeyDictionary()

    async def note(self, call: Call, version: int | None) -> None:
        for feed in self._feeds(call):
            goal = self._goals.setdefault(feed, _Goal())
            goal.written_at, goal.version = trio.current_time(), max(goal.version, version or 0)
            goal.unnumbered += version is None
            await self._number(goal, call, feed)

    async def are_cached(self, call: Call) -> bool:
        for feed in self._feeds(call) if self._goals else ():
            if (goal := self._goals.get(feed)) is None or goal.is_reached_by(feed):
                continue
            await self._number(goal, call, feed)
            wanted = attrs.evolve(goal)  # later writes are not this reader's
            with trio.move_on_at(goal.written_at + _USUAL_LAG):
                await self._engine.until(functools.partial(wanted.is_reached_by, feed))
            if not wanted.is_reached_by(feed):
                return False
        return True

    def _feeds(self, call: Call) -> list[FeedState]:
        source = self._engine.state.sources.get(call.source)
        table = source.tables.get(call.kind_name) if source else None
        return table.reporters(call.namespace or None) if table else []

    async def _number(self, goal: _Goal, call: Call, feed: FeedState) -> None:
        """Where the cluster is now is at or after any write that it has answered."""
        if goal.covered == (unnumbered := goal.unnumbered):
            return
        with contextlib.suppress(FeedError, LookupError), trio.move_on_after(_PATIENCE):
            resource = await self._client.resource(call.kind_name)
            listed = await self._client.call("list", resource, feed.scope, params={"limit": 1})
            if now := version_number(listed["metadata"]["resourceVersion"]):
                goal.version, goal.covered = max(goal.version, now), max(goal.covered, unnumbered)


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    deletion_timestamp: str | None = None


class _Written(msgspec.Struct):
    metadata: _Metadata


def _version_written(body: bytes) -> int | None:
    try:
        metadata = msgspec.json.decode(body, type=_Written).metadata
    except (ValueError, RecursionError):
        return None
    # A write that removes the last finalizer deletes the object, and answers with the version from before.
    return None if metadata.deletion_timestamp else version_number(metadata.resource_version)


def _target_of(call: Call) -> str:
    """What to ask the server for. Its address may end in a path of its own, which this must not lead out of."""
    path, query = call.path, call.parameters.text
    if "//" in path or not {".", ".."}.isdisjoint(_SEPARATORS.split(unquote(path))):
        raise StatusError(400, 'the path has a segment that is empty, "." or ".."')
    return quote(f"{path}?{query}" if query else path, safe="%/?:@!$&'()*+,;=")


async def _forward(http: HTTPClient, request: Request, target: str, token: str, *, whole: bool = False) -> Response:
    """Pass a request on, with the caller's token and nothing of the daemon's.

    The cluster's answer is given as it arrives and as it was compressed, unless it is wanted `whole`.
    """
    headers = [(name.decode(), value.decode("latin-1")) for name, value in request.raw_headers]
    headers = [pair for pair in headers if _ASKED.fullmatch(pair[0])]
    compressed = request.accepts_gzip and not whole
    headers += [("Authorization", f"Bearer {token}"), ("Accept-Encoding", "gzip" if compressed else "identity")]
    try:
        body = None if request.method in ("GET", "HEAD") else await request.read_body(MAX_BODY_SIZE)
    except HTTPError as error:
        raise StatusError(error.status, str(error)) from None
    async with contextlib.AsyncExitStack() as stack:
        try:
            with trio.fail_after(_ANSWER_TIME):
                asking = http.stream(
                    request.method, target, timeout=_ANSWER_TIME + 1, headers=headers, content=body, decompress=False
                )
                answer = await stack.enter_async_context(asking)
                response = _head_of(answer)
                if whole or answer.status in (204, 304):
                    response.body = await answer.read(_MAX_WHOLE_ANSWER)
                    return response
        except ValueError as error:
            raise StatusError(400, f"this cannot be forwarded: {error}") from None
        except (NetworkError, trio.TooSlowError) as error:
            raise _unanswered(request, str(error) or f"nothing came within {_ANSWER_TIME} s") from None

        async def relay(send: Send) -> None:
            try:
                while piece := await answer.receive():
                    await send(piece)
            except NetworkError as error:
                raise HTTPError(502, "cut", str(error)) from None

        response.stream, response.close = relay, stack.pop_all().aclose
        return response


def _head_of(answer: StreamedResponse) -> Response:
    if answer.status not in _STATUSES:
        raise StatusError(502, f"the cluster answered {answer.status}; no redirect to elsewhere is followed")
    headers = [(name, _in_ascii(answer.headers[name])) for name in _ANSWERED if name in answer.headers]
    return Response(b"", answer.status, _in_ascii(answer.headers.get("content-type", JSON)), headers)


def _in_ascii(value: str) -> str:
    return re.sub(r"[^ -~]", "?", value)


def _unanswered(request: Request, cause: str) -> StatusError:
    message = f"the cache cannot answer this, and the cluster did not: {cause}"
    if request.method in ("GET", "HEAD"):
        return StatusError(503, message)
    # A 503 comes with Retry-After, on which client-go would send the write again.
    return StatusError(502, f"{message}; the write may or may not have happened")
