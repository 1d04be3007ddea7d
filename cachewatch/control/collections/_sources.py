"""Where a collection's index and records come from: a directory or a web server, as JSON or YAML.

Errors give the line but never quote the document, since they are shown to those who may not read it.
"""

import errno
import hashlib
import json
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import trio

from cachewatch import net
from cachewatch.base import (
    CachewatchError,
    ConfigError,
    Duration,
    PathLike,
    Rule,
    checked,
    decode_text,
    load_yaml,
    parse_duration,
    read_tokens,
    syntax_hint,
)
from cachewatch.cache import freeze
from cachewatch.net import read_ca_file
from cachewatch.tasks import is_transient

_PART = re.compile(r"(?!\.\.?$)[A-Za-z0-9._:~-]{1,512}")
PART_RULE = "1 to 512 letters, digits and '._:~-', other than '.' and '..'"
_MAX_PATH_LENGTH = 1000

#: Half of what a record of the store may hold.
MAX_SIZE = 512 * 2**10
TOO_LARGE = f"it is larger than {MAX_SIZE // 2**10} KiB"
_MAX_DEPTH = 32
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep"
_HUGE_NUMBER = "a number is too large; put it in quotes"
_JSON_SLIPS = {
    r"^\s*(//|/\*|#)": "JSON has no comments, but YAML does",
    r",\s*[\]}]": "remove the comma before the closing bracket",
}
_SUFFIXES = (".json", ".yaml", ".yml")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_ACCEPT = "application/json, application/yaml;q=0.9, */*;q=0.1"
_USABLE_ETAG = re.compile(r"[!-~]{1,256}")


@attrs.frozen
class Document:
    """An index or a record.

    Attributes:
        data: What it holds.
        version: It changes whenever `data` does, and is empty if the source has none.
    """

    data: Mapping[str, Any]
    version: str = ""


class ReadFailed(CachewatchError):
    """A record source could not give a document. The message goes into a status, so it must hold no secret.

    Attributes:
        reason: `transient` (it may pass by itself), `invalid` (the document is at fault), `denied`, `gone` (the whole
            source is) or `other`.
    """

    def __init__(
        self, message: str, reason: Literal["transient", "invalid", "denied", "gone", "other"] = "other"
    ) -> None:
        super().__init__(message)
        self.reason = reason


class RecordSource(ABC):
    """Documents by path. Subclass it for a source of your own.

    Args:
        poll_interval: How often an index is read.
        recheck_interval: How often each record is read. A change of the index has them all read at once.
    """

    poll_interval = 10.0
    recheck_interval = 60.0

    @checked
    def __init__(self, *, poll_interval: Duration | None = None, recheck_interval: Duration | None = None) -> None:
        if poll_interval is not None:
            self.poll_interval = parse_duration(poll_interval)
        if recheck_interval is not None:
            self.recheck_interval = parse_duration(recheck_interval)

    @abstractmethod
    async def identity(self) -> str | None:
        """What the source stands for now, without secrets; None if that is not known yet."""

    @abstractmethod
    async def read(self, path: str, known: Document | None = None) -> Document | None:
        """The document, or None if the source says that there is none. May return `known` if that is current."""

    async def aclose(self) -> None:  # noqa: B027
        """Release connections. Nothing is being read any more."""


def is_part(text: object) -> bool:
    return isinstance(text, str) and _PART.fullmatch(text) is not None


def is_path(text: object) -> bool:
    """Whether it can only name something below the root, in a file system and in a URL alike."""
    return isinstance(text, str) and len(text) <= _MAX_PATH_LENGTH and all(map(is_part, text.split("/")))


def _check_below_root(path: str) -> None:
    if not is_path(path):
        raise ReadFailed(f"expected a path whose parts are {PART_RULE}, got {path!r:.80}", "invalid")


def parse_document(content: bytes, name: str, *, is_json: bool) -> Mapping[str, Any]:
    """An immutable mapping, or `ReadFailed`."""
    try:
        if len(content) > MAX_SIZE:
            raise ValueError(TOO_LARGE)
        text = decode_text(content).rstrip("\x1a")  # some Windows tools end a file with Ctrl-Z
        if is_json and text.strip():
            data = _load_json(text)
        else:
            data = load_yaml(text, strict=True, max_depth=_MAX_DEPTH, max_size=MAX_SIZE)
        if not isinstance(data, dict):
            raise ValueError("it is empty" if data is None else "expected a mapping of names to values")
    except ValueError as error:
        raise ReadFailed(f"{name}: {error}", "invalid") from None
    frozen: Mapping[str, Any] = freeze(data)
    return frozen


def _load_json(text: str) -> Any:
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant, parse_int=_integer)
    except json.JSONDecodeError as error:
        hint = syntax_hint(text, error.lineno, _JSON_SLIPS)
        raise ValueError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}{hint}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [data]
    for _ in range(_MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = [item for container in containers for item in container]
    if level:
        raise ValueError(_TOO_DEEP)
    try:
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("a \\u escape gives half of a surrogate pair") from None
    except ValueError:
        raise ValueError(_HUGE_NUMBER) from None
    return data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the name {key!r:.80} is given twice")
        mapping[key] = value
    return mapping


def _integer(digits: str) -> int:
    if len(digits) > 100:
        raise ValueError(_HUGE_NUMBER)
    return int(digits)


def _refuse_constant(word: str) -> None:
    raise ValueError(f"not valid JSON: {word} is not a number")


class DirectoryRecords(RecordSource):
    """The document `a/b` is the file `a/b.json`, `a/b.yaml` or `a/b.yml`. Links may lead only to files inside.

    Args:
        path: The directory. It may be a link that is repointed.
    """

    poll_interval = 1.0
    recheck_interval = 5.0

    @checked
    def __init__(
        self, path: PathLike, *, poll_interval: Duration | None = None, recheck_interval: Duration | None = None
    ) -> None:
        super().__init__(poll_interval=poll_interval, recheck_interval=recheck_interval)
        self._path = Path(path).absolute()
        self._has_existed = False

    async def identity(self) -> str | None:
        """None until the directory first exists."""
        try:
            return (await trio.to_thread.run_sync(self._root, abandon_on_cancel=True)).as_uri()
        except ReadFailed as error:
            if error.reason == "gone" and not self._has_existed:
                return None
            raise

    async def read(self, path: str, known: Document | None = None) -> Document | None:
        _check_below_root(path)
        return await trio.to_thread.run_sync(self._read, path, known, abandon_on_cancel=True)

    def _root(self) -> Path:
        """Resolved every time, since tools publish a new version by repointing a link."""
        try:
            root = Path(os.path.realpath(self._path, strict=True))
            if not stat.S_ISDIR(root.stat().st_mode):
                raise ReadFailed(f"{self._path} is not a directory", "denied")
        except OSError as error:
            raise _failure(str(self._path), error) from error
        self._has_existed = True
        return root

    def _read(self, path: str, known: Document | None) -> Document | None:
        root = self._root()
        files = {name: data for suffix in _SUFFIXES if (data := _content(root, name := path + suffix)) is not None}
        if not files:
            return None
        if len(files) > 1:
            raise ReadFailed(f"expected one file, found {' and '.join(files)}", "invalid")
        name, content = files.popitem()
        version = hashlib.sha256(f"{name}\0".encode() + content).hexdigest()[:32]
        if known is not None and known.version == version:
            return known
        return Document(parse_document(content, name, is_json=name.endswith(".json")), version)


def _content(root: Path, name: str) -> bytes | None:
    try:
        target = Path(os.path.realpath(root / name, strict=True))
        if not target.is_relative_to(root):
            raise ReadFailed(f"{name}: a link leads out of the directory", "invalid")
        descriptor = _open_below(root, target.relative_to(root).parts)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ReadFailed(f"{name}: it is not a regular file", "invalid")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(MAX_SIZE + 1)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise _failure(name, error) from error


def _open_below(root: Path, parts: tuple[str, ...]) -> int:
    """Follows no link, so one put in place after the path was checked leads nowhere. A pipe does not block it."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for part in parts:
        try:
            inner = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


def _failure(name: str, error: OSError) -> ReadFailed:
    message = f"{name}: {error.strerror}"
    if error.errno in _ABSENT:
        return ReadFailed(message, "gone")
    if isinstance(error, PermissionError):
        return ReadFailed(message, "denied")
    return ReadFailed(message, "transient" if error.errno in _TRANSIENT else "other")


class HTTPRecords(RecordSource):
    """The document `a/b` is at `url/a/b`, plus `suffix`. Its version is its ETag. Redirects are not followed.

    Args:
        url: The base URL, without a query.
        suffix: Added to every path, such as `".json"` for a server of static files.
        token_file: A file with a bearer token. It is read for every request.
        ca_cert_file: The CA to trust, in place of the system's.
        timeout: For one request. No read may take more than a minute.
    """

    @checked
    def __init__(
        self,
        url: str,
        *,
        suffix: Annotated[str, Rule('a file ending such as ".json"', pattern=r"(\.[A-Za-z0-9]{1,16})?")] = "",
        token_file: PathLike | None = None,
        ca_cert_file: PathLike | None = None,
        timeout: Duration = 10,
        poll_interval: Duration | None = None,
        recheck_interval: Duration | None = None,
    ) -> None:
        super().__init__(poll_interval=poll_interval, recheck_interval=recheck_interval)
        try:
            if "?" in url or "#" in url:
                raise ValueError("expected a URL without a query or a fragment")
            self._identity = str(net.check_url(url).copy_with(userinfo=b"")).rstrip("/")
        except ValueError as error:
            raise ConfigError("url", str(error)) from None
        self._suffix = suffix
        self._timeout = parse_duration(timeout)
        self._token_file = None if token_file is None else Path(token_file).absolute()
        if self._token_file:
            read_tokens(self._token_file)
        self._client = net.HTTPClient(url, tls=None if ca_cert_file is None else read_ca_file(Path(ca_cert_file)))

    async def identity(self) -> str:
        return self._identity

    async def read(self, path: str, known: Document | None = None) -> Document | None:
        _check_below_root(path)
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
    if is_transient(status):
        return ReadFailed(message, "transient")
    if status in (401, 403):
        return ReadFailed(message, "denied")
    return ReadFailed(f"{message}; redirects are not followed" if 300 <= status < 400 else message)
