"""The `oidc` auth-provider: an id-token in the kubeconfig, renewed with its refresh token and saved there again."""

import base64
import contextlib
import fcntl
import json
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote_plus, urlencode

import msgspec
import trio

from cachewatch.base import FeedError, NeedsAttention, printable
from cachewatch.net import HTTPClient, NetworkError, Response, proxy_from_environment

from ._credentials import Credential, as_base64, is_token, tls_context
from ._kubeconfig import Cluster, ClusterAccess, parse_document, read_pem, read_text

#: An id-token is renewed this many seconds before it expires.
EXPIRY_MARGIN = 10
T = TypeVar("T")


class _Claims(msgspec.Struct):
    exp: float


class _Issuer(msgspec.Struct):
    token_endpoint: str


class _Grant(msgspec.Struct):
    id_token: str | None = None
    refresh_token: str | None = None
    error: str = ""


async def id_token(access: ClusterAccess) -> Credential:
    """The user's id-token, renewed first if it has expired."""
    if (held := _bearer(_settings(access).get("id-token", ""))).expires > time.time():
        return held
    assert access.user_file is not None
    path = access.user_file
    try:
        async with _locked(path):
            settings = _settings(access.reread())  # another program may have renewed it, and spent our refresh token
            if (held := _bearer(settings.get("id-token", ""))).expires > time.time():
                return held
            return await _renew(settings, path, access.user_name)
    except NetworkError as error:
        raise (NeedsAttention if error.untrusted else FeedError)(f"cannot renew the id-token: {error}") from None
    except OSError as error:
        raise NeedsAttention(f"cannot renew the id-token: cannot write to {path}: {error.strerror}") from None
    except ValueError as error:
        raise NeedsAttention(f"cannot renew the id-token: {error}") from None


def _settings(access: ClusterAccess) -> dict[str, str]:
    return access.user.auth_provider.config if access.user.auth_provider else {}


def _bearer(token: str) -> Credential:
    """What is not a JWT counts as expired."""
    try:
        _, claims, _ = token.strip().split(".")
        expires = msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=_Claims).exp
    except ValueError:
        expires = 0
    return Credential(f"Bearer {token.strip()}", expires=expires - EXPIRY_MARGIN if is_token(token.strip()) else 0)


@contextlib.asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    """A refresh token may be good for one use, so sources and processes that share the file take turns."""
    with path.open("r+b") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await trio.sleep(0.05)
        yield


async def _renew(settings: dict[str, str], path: Path, user: str) -> Credential:
    for key in ("refresh-token", "idp-issuer-url", "client-id"):
        if not settings.get(key):
            raise ValueError(f'user "{user}" has no {key}; sign in again')
    _with_tokens(path, user, {"id-token": "-", "refresh-token": "-"})  # spend nothing that can't be saved
    url = settings["idp-issuer-url"].rstrip("/") + "/.well-known/openid-configuration"
    endpoint = _decode(await _request(settings, "GET", url), _Issuer).token_endpoint
    with trio.CancelScope(shield=True):  # once it is sent, the answer may hold the only refresh token that works
        grant = await _redeem(settings, endpoint)
        tokens = {"id-token": grant.id_token, "refresh-token": grant.refresh_token}
        text = _with_tokens(path, user, {key: token for key, token in tokens.items() if token})
        with path.open("r+b") as file:
            file.write(text.encode())
            file.truncate()
            os.fsync(file)
    if not grant.id_token or not is_token(grant.id_token):
        raise ValueError('the issuer gave no id_token; sign in again, with the scope "openid"')
    return _bearer(grant.id_token)


async def _redeem(settings: dict[str, str], endpoint: str) -> _Grant:
    """Issuers want the client's name either in a header or in the form, and don't say which."""
    client = {"client_id": settings["client-id"], "client_secret": settings.get("client-secret", "")}
    form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"].strip()}
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    basic = {"Authorization": "Basic " + as_base64(":".join(map(quote_plus, client.values())))}
    answer = await _request(settings, "POST", endpoint, headers=headers | basic, content=urlencode(form).encode())
    if answer.status != 200:
        form |= {key: value for key, value in client.items() if value}
        answer = await _request(settings, "POST", endpoint, headers=headers, content=urlencode(form).encode())
    if answer.status in (400, 401):
        reason = msgspec.json.decode(answer.body, type=_Grant).error if answer.body.startswith(b"{") else ""
        raise ValueError(
            f"the issuer refused the refresh-token ({printable(reason[:80]) or answer.status}); sign in again"
        )
    return _decode(answer, _Grant)


async def _request(settings: dict[str, str], method: str, url: str, **options: Any) -> Response:
    key = "idp-certificate-authority"
    tls = tls_context(Cluster(), read_pem(settings.get(f"{key}-data", ""), settings.get(key, ""), key), Credential())
    async with HTTPClient(tls=tls, proxy=proxy_from_environment(url), follow_redirects=True) as http:
        return await http.request(method, url, timeout=15, max_size=2**20, **options)


def _decode(answer: Response, cls: type[T]) -> T:
    if answer.status != 200:
        raise NetworkError(f"the issuer answered {answer.status}")
    return msgspec.json.decode(answer.body, type=cls)


def _with_tokens(path: Path, user: str, tokens: dict[str, str]) -> str:
    """The file's text with these settings of the user's provider, and all else as it was typed."""
    text = read_text(path, "the file")
    try:
        expected = parse_document(text)
        entry = [entry.get("name") for entry in expected["users"]].index(user)
        expected["users"][entry]["user"]["auth-provider"]["config"] |= tokens
        for key, token in tokens.items():
            text = _with_setting(text, user, key, json.dumps(token))
        if parse_document(text) == expected:
            return text
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError(f'cannot save tokens in {path}: write out the auth-provider of user "{user}" without YAML aliases')


def _with_setting(text: str, user: str, key: str, value: str) -> str:
    import yaml  # slow to import

    def fields(node: Any) -> dict[str, Any]:
        return {name.value: item for name, item in node.value}

    try:
        root = next(yaml.compose_all(text.replace("\t", " "), yaml.SafeLoader))  # JSON may be indented with tabs
    except yaml.YAMLError:
        raise ValueError from None
    [entry] = (
        each for each in map(fields, fields(root)["users"].value) if "name" in each and each["name"].value == user
    )
    config = fields(fields(entry["user"])["auth-provider"])["config"]
    for name, item in reversed(config.value):
        if name.value == key:
            start = name.end_mark.index
            end = start + len(text[start : item.end_mark.index].rstrip())
            return f"{text[:start]}: {value}{text[end:]}"
    first = config.value[0][0].start_mark
    setting = f'"{key}": {value}, ' if config.flow_style else f"{key}: {value}\n{' ' * first.column}"
    return text[: first.index] + setting + text[first.index :]
