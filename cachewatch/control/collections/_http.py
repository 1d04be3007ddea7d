"""A web server as a record source, read with conditional requests."""

import os
import re
from pathlib import Path

import trio

from cachewatch import net
from cachewatch._files import read_ca_file, read_tokens
from cachewatch.cache import ConfigError, Duration, parse_duration

from ._formats import MAX_SIZE, TOO_LARGE, parse_document
from ._source import Document, ReadFailed, RecordSource, check_path

_ACCEPT = "application/json, application/yaml;q=0.9, */*;q=0.1"
_USABLE_ETAG = re.compile(r"[!-~]{1,256}")


class HTTPRecords(RecordSource):
    """The document `a/b` is at `url/a/b`, plus `suffix`. Its version is its ETag. Redirects are not followed."""

    def __init__(
        self,
        url: str,
        *,
        suffix: str = "",
        token_file: str | os.PathLike[str] | None = None,
        ca_cert_file: str | os.PathLike[str] | None = None,
        timeout: Duration = 10,
        poll_interval: Duration | None = None,
        recheck_interval: Duration | None = None,
    ) -> None:
        super().__init__(poll_interval=poll_interval, recheck_interval=recheck_interval)
        try:
            if not isinstance(url, str) or "?" in url or "#" in url:
                raise ValueError("expected a URL without a query or a fragment")
            self._identity = str(net.check_url(url).copy_with(userinfo=b"")).rstrip("/")
        except ValueError as error:
            raise ConfigError("url", str(error)) from None
        if not isinstance(suffix, str) or not re.fullmatch(r"(\.[A-Za-z0-9]{1,16})?", suffix):
            raise ConfigError("suffix", f'expected a file ending such as ".json", got {suffix!r:.80}')
        self._suffix = suffix
        self._timeout = parse_duration(timeout, "timeout")
        self._token_file = None if token_file is None else Path(token_file).absolute()
        if self._token_file:
            read_tokens(self._token_file)
        self._client = net.HTTPClient(url, tls=None if ca_cert_file is None else read_ca_file(Path(ca_cert_file)))

    async def identity(self) -> str:
        return self._identity

    async def read(self, path: str, known: Document | None = None) -> Document | None:
        check_path(path)
        name = path + self._suffix
        response = await self._get(name, known.version if known else "")
        if response.status == 304 and known and known.version:
            return known
        if response.status in (404, 410):
            return None
        if response.status != 200:
            raise _refusal(name, response.status)
        is_json = self._suffix == ".json" or "json" in response.headers.get("Content-Type", "").lower()
        data = await trio.to_thread.run_sync(lambda: parse_document(response.body, name, is_json=is_json))
        etag = response.headers.get("ETag", "")
        return Document(data, etag if _USABLE_ETAG.fullmatch(etag) else "")

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _get(self, name: str, etag: str) -> "net.Response":
        headers = {"Accept": _ACCEPT, **({"If-None-Match": etag} if etag else {})}
        try:
            if self._token_file:  # read each time, so that it can be replaced
                tokens = await trio.to_thread.run_sync(read_tokens, self._token_file)
                headers["Authorization"] = f"Bearer {tokens[0]}"
            return await self._client.request(
                "GET", f"/{name}", headers=headers, timeout=self._timeout, max_size=MAX_SIZE
            )
        except ConfigError as error:
            raise ReadFailed(error.problem, "denied") from error
        except net.TooLarge as error:
            raise ReadFailed(f"{name}: {TOO_LARGE}", "invalid") from error
        except net.NetworkError as error:
            raise ReadFailed(str(error), "denied" if error.untrusted else "transient") from error


def _refusal(name: str, status: int) -> ReadFailed:
    message = f"{name}: the server answered {status}"
    if status in (408, 429) or status >= 500:
        return ReadFailed(message, "transient")
    if status in (401, 403):
        return ReadFailed(message, "denied")
    return ReadFailed(f"{message}; redirects are not followed" if 300 <= status < 400 else message)
