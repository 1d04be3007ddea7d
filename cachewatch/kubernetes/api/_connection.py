"""A pool of connections to one cluster, whose credentials are kept current."""

import hashlib
import math
import time
from collections.abc import Iterator
from urllib.parse import quote, urlsplit

import attrs
import trio

from cachewatch.base import ConfigError, FeedError, NeedsAttention, describe_error
from cachewatch.net import HTTPClient, host_and_port, proxy_from_environment

from ._credentials import Credential, run_plugin, stored_credential, tls_context
from ._kubeconfig import ClusterAccess, User, read_pem
from ._oidc import id_token

#: Seconds between two readings of the kubeconfig and the files that it names.
REREAD_INTERVAL = 60
#: Seconds for which an issuer's failure, or what it gave after a refusal, stands for every feed that asks.
ISSUER_PAUSE = 5


class _SignIn:
    """One run of a plugin, or renewal of an id-token. It outlives the requests that wait, which have time limits."""

    def __init__(self, access: ClusterAccess, ca_cert: str) -> None:
        self.user = access.user
        self._outcome: Credential | FeedError = FeedError("signing in was cancelled")
        self._scope, self._done = trio.CancelScope(), trio.Event()
        trio.lowlevel.spawn_system_task(self._run, access, ca_cert)

    async def outcome(self) -> Credential | FeedError:
        await self._done.wait()
        return self._outcome

    async def cancel(self) -> None:
        self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self._done.wait()

    async def _run(self, access: ClusterAccess, ca_cert: str) -> None:
        plugin = self.user.plugin
        try:
            with self._scope:
                self._outcome = await (run_plugin(plugin, access.cluster, ca_cert) if plugin else id_token(access))
        except Exception as error:  # one that left a system task would end the program
            self._outcome = error if isinstance(error, FeedError) else NeedsAttention(describe_error(error))
        finally:
            self._done.set()


class ClusterConnection:
    def __init__(self, access: ClusterAccess) -> None:
        """Check the settings and files, or raise `ConfigError`. Nothing is contacted or run."""
        self.access = access
        #: The kubeconfig now gives the context another server, as after a cluster is made anew.
        self.has_moved = False
        self._lock = trio.Lock()
        self._signs = access.cluster.is_tls
        self._stored = self.credential = self._stored_in(access)
        self._sign_in: _SignIn | None = None
        self._ca_cert = _ca_cert(access)
        self._http = self._open(access, self._ca_cert, self.credential)
        self._replaced: HTTPClient | None = None  # it may still carry watches
        self._bare: tuple[object, HTTPClient] | None = None  # with the settings that it was opened for
        self._reread_at = -math.inf
        self._issued: Credential | None = None
        self._issuer_error: FeedError | None = None
        self._issuer_paused_until = -math.inf

    @property
    def cluster_id(self) -> str:
        """Tells clusters apart, even one rebuilt at the same address."""
        server = self.access.cluster.server
        authority = hashlib.sha256("".join(self._ca_cert.split()).encode()).hexdigest()[:16]
        return f"{host_and_port(server)}{urlsplit(server).path.rstrip('/')} {authority}"

    @property
    def why_anonymous(self) -> str:
        """Why requests carry no credentials, where the kubeconfig seems to give some."""
        if self.access.user_name and self.access.user_file is None:
            return f'the kubeconfig has no user "{self.access.user_name}"'
        withheld = self.access.user.has_credentials and not self._signs
        return "credentials are not sent to an http:// server" if withheld else ""

    async def current(self) -> tuple[HTTPClient, Credential]:
        if trio.current_time() >= self._reread_at or self._needs_issuer():
            async with self._lock:
                await self._renew()
        return self._http, self.credential

    def without_credentials(self) -> HTTPClient:
        """Connections of their own for other people's requests: with no client certificate, and no impersonation."""
        settings = (self.access.cluster, self._ca_cert)
        if self._bare is None or self._bare[0] != settings:
            self._bare = settings, self._open(attrs.evolve(self.access, user=User()), self._ca_cert, Credential())
        return self._bare[1]

    async def refused(self, credential: Credential) -> bool:
        """Say that a credential was refused, and learn whether there is now another to try."""
        if credential == self.credential:
            self.reread_soon()
            if trio.current_time() >= self._issuer_paused_until:
                self._issued, self._issuer_error = None, None
                self._issuer_paused_until = trio.current_time() + ISSUER_PAUSE
        if (await self.current())[1] == credential and not self.access.cluster.is_tls and self.access.cluster.is_local:
            # `kubectl proxy` signs only requests that bring no credentials, but another local server may want them.
            self._signs = not self._signs
            self.reread_soon()
        return (await self.current())[1] != credential

    def reread_soon(self) -> None:
        self._reread_at = -math.inf

    async def aclose(self) -> None:
        await self._end_sign_in()
        for http in filter(None, (self._replaced, self._http, self._bare[1] if self._bare else None)):
            await http.aclose()
        self.reread_soon()  # the next use may be on another clock
        self._issuer_paused_until = -math.inf

    def _stored_in(self, access: ClusterAccess) -> Credential:
        return stored_credential(access.user) if self._signs else Credential()

    def _needs_issuer(self) -> bool:
        user, stored = self.access.user, self._stored  # as in kubectl, what is stored wins
        has_issuer = stored == Credential() if user.plugin else bool(user.auth_provider and not stored.authorization)
        return self._signs and has_issuer and (self._issued is None or time.time() >= self._issued.expires)

    async def _renew(self) -> None:
        try:
            if trio.current_time() >= self._reread_at:
                await self._reread()
            if self._needs_issuer():
                issued = await self._ask_issuer()
                await self._adopt(self.access, self._ca_cert, issued)
                self._issued = issued
        except ConfigError as error:
            raise NeedsAttention(error.problem) from None

    async def _reread(self) -> None:
        try:
            access = await trio.to_thread.run_sync(self.access.reread) if self.access.files else self.access
        except ConfigError:
            access = self.access  # it is being edited, or was removed: what we have may still work
        self.has_moved = access.cluster.server != self.access.cluster.server
        if self.has_moved or (self.access.user_file and not access.user_file):
            access = self.access  # a source never moves to another cluster, nor falls back to being anonymous
        try:
            stored, ca_cert = self._stored_in(access), _ca_cert(access)
            issued = (
                self._issued if self._signs and stored == self._stored and access.user == self.access.user else None
            )
            await self._adopt(access, ca_cert, issued or stored)
        except ConfigError:
            # Half of a rotation, perhaps. Go on with what we have, and look again shortly.
            self._reread_at = trio.current_time() + 1
        else:
            self._stored, self._issued = stored, issued
            self._reread_at = trio.current_time() + REREAD_INTERVAL

    async def _ask_issuer(self) -> Credential:
        if self._issuer_error and trio.current_time() < self._issuer_paused_until:
            raise type(self._issuer_error)(str(self._issuer_error))
        if self._sign_in and self._sign_in.user != self.access.user:
            await self._end_sign_in()
        self._sign_in = self._sign_in or _SignIn(self.access, self._ca_cert)
        outcome = await self._sign_in.outcome()
        self._sign_in = self._issuer_error = None
        if isinstance(outcome, FeedError):
            self._issuer_error, self._issuer_paused_until = outcome, trio.current_time() + ISSUER_PAUSE
            raise outcome
        if self._stored.certificate:
            return attrs.evolve(outcome, certificate=self._stored.certificate, key=self._stored.key)
        return outcome

    async def _end_sign_in(self) -> None:
        sign_in, self._sign_in = self._sign_in, None
        if sign_in:
            await sign_in.cancel()

    async def _adopt(self, access: ClusterAccess, ca_cert: str, credential: Credential) -> None:
        def connection_settings(access: ClusterAccess, ca_cert: str, credential: Credential) -> object:
            return access.cluster, list(_impersonation(access.user)), ca_cert, credential.certificate, credential.key

        settings = (access, ca_cert, credential)
        if connection_settings(*settings) != connection_settings(self.access, self._ca_cert, self.credential):
            http = self._open(*settings)
            if self._replaced:
                await self._replaced.aclose()
            self._replaced, self._http = self._http, http
        self.access, self._ca_cert, self.credential = settings

    def _open(self, access: ClusterAccess, ca_cert: str, credential: Credential) -> HTTPClient:
        cluster = access.cluster
        tls = tls_context(cluster, ca_cert, credential) if cluster.is_tls else None
        headers = [("Accept-Encoding", "identity" if cluster.disable_compression else "gzip")]
        try:
            return access.http or HTTPClient(
                cluster.server,
                tls=tls,
                server_name=cluster.tls_server_name,
                proxy=cluster.proxy_url or proxy_from_environment(cluster.server),
                proxy_ca_cert=ca_cert if tls else "",
                follow_redirects=True,
                headers=[*headers, *_impersonation(access.user)],
            )
        except ValueError as error:
            raise ConfigError("kubeconfig", f"the proxy: {error}") from None


def _ca_cert(access: ClusterAccess) -> str:
    cluster = access.cluster
    return read_pem(cluster.certificate_authority_data, cluster.certificate_authority, "certificate-authority")


def _impersonation(user: User) -> Iterator[tuple[str, str]]:
    extra = {f"Extra-{quote(key, safe='')}": values for key, values in user.as_user_extra.items()}
    for name, values in {"User": [user.as_user], "Uid": [user.as_uid], "Group": user.as_groups, **extra}.items():
        yield from ((f"Impersonate-{name}", value) for value in values if value)
