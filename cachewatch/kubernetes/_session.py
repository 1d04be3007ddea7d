"""A connection pool with current credentials, renewed as they rotate, expire or are refused."""

import hashlib
import math
import time
from collections.abc import Iterator
from urllib.parse import quote, urlsplit

import trio

from cachewatch.cache import ConfigError
from cachewatch.net import HTTPClient, proxy_from_environment
from cachewatch.pipeline import NeedsAttention

from ._credentials import Credential, run_plugin, stored_credential, tls_context
from ._kubeconfig import Access, User, read_pem

#: Seconds between two readings of the kubeconfig and the files that it names.
REREAD_INTERVAL = 60
#: Seconds for which a plugin's failure, or what it gave after a refusal, stands for every feed that asks.
PLUGIN_PAUSE = 5
#: A plugin's credential is renewed this many seconds before it expires.
EXPIRY_MARGIN = 10


class Session:
    def __init__(self, access: Access) -> None:
        """Check the settings and files, or raise `ConfigError`. Nothing is contacted or run."""
        self.access = access
        #: The kubeconfig now gives the context another server, as after a cluster is made anew.
        self.has_moved = False
        self._lock = trio.Lock()
        self._stored = self.credential = stored_credential(access.user)
        self._ca_cert = _ca_cert(access)
        self._http = self._open(access, self._ca_cert, self.credential)
        self._replaced: HTTPClient | None = None  # it may still carry watches
        self._reread_at = -math.inf
        self._issued: Credential | None = None
        self._plugin_error: NeedsAttention | None = None
        self._plugin_paused_until = -math.inf

    @property
    def cluster_id(self) -> str:
        """Tells clusters apart, even one rebuilt at the same address."""
        address = urlsplit(self.access.cluster.server)
        authority = hashlib.sha256("".join(self._ca_cert.split()).encode()).hexdigest()[:16]
        return f"{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')} {authority}"

    @property
    def is_private(self) -> bool:
        """Whether a token can be sent without others reading it."""
        address = urlsplit(self.access.cluster.server)
        return address.scheme == "https" or address.hostname in ("localhost", "127.0.0.1", "::1")

    async def current(self) -> tuple[HTTPClient, Credential]:
        if trio.current_time() >= self._reread_at or self._needs_plugin():
            async with self._lock:
                await self._renew()
        return self._http, self.credential

    async def refused(self, credential: Credential) -> bool:
        """Say that a credential was refused, and learn whether there is now another to try."""
        if credential == self.credential:
            self.reread_soon()
            if trio.current_time() >= self._plugin_paused_until:
                self._issued, self._plugin_error = None, None
                self._plugin_paused_until = trio.current_time() + PLUGIN_PAUSE
        return (await self.current())[1] != credential

    def reread_soon(self) -> None:
        self._reread_at = -math.inf

    async def aclose(self) -> None:
        for http in filter(None, (self._replaced, self._http)):
            await http.aclose()
        self.reread_soon()  # the next use may be on another clock
        self._plugin_paused_until = -math.inf

    def _needs_plugin(self) -> bool:
        if self.access.user.plugin is None or self._stored != Credential():  # as in kubectl, what is stored wins
            return False
        return self._issued is None or time.time() >= self._issued.expires - EXPIRY_MARGIN

    async def _renew(self) -> None:
        try:
            if trio.current_time() >= self._reread_at:
                await self._reread()
            if self._needs_plugin():
                issued = await self._ask_plugin()
                await self._adopt(self.access, self._ca_cert, issued)
                self._issued = issued
        except ConfigError as error:
            raise NeedsAttention(error.problem) from None

    async def _reread(self) -> None:
        try:
            access = await trio.to_thread.run_sync(self.access.reread)
        except ConfigError:
            access = self.access  # it is being edited, or was removed: what we have may still work
        self.has_moved = access.cluster.server != self.access.cluster.server
        if self.has_moved:
            access = self.access  # a source never moves to another cluster
        try:
            stored, ca_cert = stored_credential(access.user), _ca_cert(access)
            issued = self._issued if stored == Credential() and access.user == self.access.user else None
            await self._adopt(access, ca_cert, issued or stored)
        except ConfigError:
            # Half of a rotation, perhaps. Go on with what we have, and look again shortly.
            self._reread_at = trio.current_time() + 1
        else:
            self._stored, self._issued = stored, issued
            self._reread_at = trio.current_time() + REREAD_INTERVAL

    async def _ask_plugin(self) -> Credential:
        if self._plugin_error and trio.current_time() < self._plugin_paused_until:
            raise NeedsAttention(str(self._plugin_error))
        assert self.access.user.plugin is not None
        try:
            self._plugin_error = None
            return await run_plugin(self.access.user.plugin, self.access.cluster, self._ca_cert)
        except NeedsAttention as error:
            self._plugin_error, self._plugin_paused_until = error, trio.current_time() + PLUGIN_PAUSE
            raise

    async def _adopt(self, access: Access, ca_cert: str, credential: Credential) -> None:
        def connection_settings(access: Access, ca_cert: str, credential: Credential) -> object:
            return access.cluster, list(_impersonation(access.user)), ca_cert, credential.certificate, credential.key

        settings = (access, ca_cert, credential)
        if connection_settings(*settings) != connection_settings(self.access, self._ca_cert, self.credential):
            http = self._open(*settings)
            if self._replaced:
                await self._replaced.aclose()
            self._replaced, self._http = self._http, http
        self.access, self._ca_cert, self.credential = settings

    def _open(self, access: Access, ca_cert: str, credential: Credential) -> HTTPClient:
        cluster = access.cluster
        tls = tls_context(cluster, ca_cert, credential) if cluster.server.lower().startswith("https:") else None
        headers = [("Accept-Encoding", "identity" if cluster.disable_compression else "gzip")]
        try:
            return HTTPClient(
                cluster.server,
                tls=tls,
                server_name=cluster.tls_server_name,
                proxy=cluster.proxy_url or proxy_from_environment(cluster.server),
                headers=[*headers, *_impersonation(access.user)],
            )
        except ValueError as error:
            raise ConfigError("kubeconfig", f"the proxy: {error}") from None


def _ca_cert(access: Access) -> str:
    cluster = access.cluster
    return read_pem(cluster.certificate_authority_data, cluster.certificate_authority, "certificate-authority")


def _impersonation(user: User) -> Iterator[tuple[str, str]]:
    extra = {f"Extra-{quote(key, safe='')}": values for key, values in user.as_user_extra.items()}
    for name, values in {"User": [user.as_user], "Uid": [user.as_uid], "Group": user.as_groups, **extra}.items():
        yield from ((f"Impersonate-{name}", value) for value in values if value)
