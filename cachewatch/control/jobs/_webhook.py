"""The handler that posts a job to a URL."""

import base64
import contextlib
import html
import math
import os
import re
import ssl
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import attrs
import msgspec
import trio

from cachewatch import net
from cachewatch.base import ConfigError, read_small_file, read_tokens, some_of
from cachewatch.tasks import asked_pause, is_transient

from ._handlers import JobContext, clipped
from ._job import Job, JobFailed
from ._templates import Text, fields_in, fill_body

_KEPT_ANSWER = 500
_ANSWER_TIMEOUT = 5
#: A shorter part of a URL or header is too likely to be an ordinary word of an answer.
_SHORTEST_SECRET = 6
_SLACK_HOSTS = ("hooks.slack.com", "slack.com", "hooks.slack-gov.com")


@attrs.frozen
class SecretText:
    """It is read for each request, so that a file can be rotated."""

    file: Path | None = None
    env: str = ""
    prefix: str = ""

    def read(self, setting: str) -> str:
        text = (read_small_file(self.file, setting) if self.file else os.environ.get(self.env, "")).strip()
        where = self.file or f"the variable {self.env}"
        if not text:
            raise ConfigError(setting, f"{where} is empty{'' if self.file else ' or not set'}")
        if not (text.isascii() and text.isprintable()):
            raise ConfigError(setting, f"expected {where} to hold one line of ASCII")
        return self.prefix + text


@attrs.frozen(repr=False)
class Webhook:
    """The URL and the headers may be secrets, so no message holds them."""

    url: str | SecretText
    token_file: Path | None = None
    tls: ssl.SSLContext | None = None
    headers: Mapping[str, Text | SecretText] = attrs.Factory(dict)
    #: From `parse_body`. With None, the job's input is sent.
    body: Any = None
    escape: Literal["slack", "none"] | None = None

    def read_secrets(self) -> tuple[str, dict[str, str]]:
        """The URL, and the headers that come from files and variables. Raises `ConfigError`."""
        url = self.url if isinstance(self.url, str) else self.url.read("webhook")
        try:
            net.check_url(url)
        except ValueError as error:
            raise ConfigError("webhook", str(error)) from None
        headers = {name: each.read("headers") for name, each in self.headers.items() if isinstance(each, SecretText)}
        if self.token_file is not None:
            headers["Authorization"] = f"Bearer {read_tokens(self.token_file)[0]}"
        return url, headers

    async def __call__(self, job: Job, context: JobContext) -> str:
        try:
            url, secrets = self.read_secrets()
        except ConfigError as error:
            raise JobFailed(f"the webhook can't be called: {error}") from error
        texts = {name: each for name, each in self.headers.items() if isinstance(each, Text)}
        filled = {name: each.fill(job, _header_text).strip() for name, each in texts.items()}
        given = {"Content-Type": "application/json", "Idempotency-Key": job.id, **filled, **secrets}
        headers = dict({name.lower(): (name, value) for name, value in given.items()}.values())
        body = msgspec.json.encode(self._body(job, url))
        try:
            async with (
                net.HTTPClient(tls=self.tls, proxy=net.proxy_from_environment(url)) as client,
                client.stream("POST", url, headers=headers, content=body, timeout=math.inf) as response,
            ):
                if 200 <= (status := response.status) < 300:
                    return f"the webhook answered {status}{self._note_absent(job)}"
                answer = b""
                with trio.move_on_after(_ANSWER_TIMEOUT), contextlib.suppress(net.NetworkError):
                    # More than is kept, so that a secret in what is kept is whole, and can be found.
                    while len(answer) < 20 * _KEPT_ANSWER and (chunk := await response.receive()):
                        answer += chunk
        except net.NetworkError as error:
            raise JobFailed(f"the webhook failed: {error}") from error
        literals = [part for each in texts.values() for part in each.parts if isinstance(part, str)]
        reason = _without([_private_part(url), *secrets.values(), *literals], answer.decode(errors="replace"))
        raise JobFailed(
            f"the webhook answered {status}: {reason[:_KEPT_ANSWER]}".rstrip(": \n"),
            final=not is_transient(status),
            retry_after=asked_pause(response.headers),
        )

    def _note_absent(self, job: Job) -> str:
        """A field may be misspelt where `check` can't tell, and that is no reason to lose a page."""
        absent = {each.path.text for each in fields_in([self.body, self.headers]) if each.value(job) is None}
        return f"; the job has no {some_of(sorted(absent))}" if absent else ""

    def _body(self, job: Job, url: str) -> object:
        if self.body is None:
            return job.input
        is_slack = self.escape == "slack" or (self.escape is None and urlsplit(url).hostname in _SLACK_HOSTS)
        # Slack's mentions and links are made with <, > and &, and it decodes no other entities.
        return fill_body(self.body, job, partial(html.escape, quote=False) if is_slack else str)


def _header_text(text: str) -> str:
    return clipped(text.encode("unicode_escape").decode())


def _private_part(url: str) -> str:
    parts = urlsplit(url)
    written = f"{parts.password or ''} {parts.path} {parts.query}"
    login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username is not None else ""
    return f"{written} {unquote(written)} {base64.b64encode(login.encode()).decode()}"


def _without(secrets: Iterable[str], answer: str) -> str:
    """A receiver may quote what it refuses, whole or in part, and every reader of the daemon sees a job's message."""
    pieces = {piece for secret in secrets for piece in re.split(r"[\s/&=]", secret) if len(piece) >= _SHORTEST_SECRET}
    for piece in sorted(pieces, key=len, reverse=True):
        answer = answer.replace(piece, "<redacted>")
    return answer
