"""Why the API server refuses. Each error is a `FeedError`, so a feed can let it through."""

import re
from collections.abc import Mapping

import msgspec

from cachewatch.base import FeedError, NeedsAttention, printable
from cachewatch.tasks import asked_pause

#: The longest `Retry-After` that is honoured in full, in seconds.
MAX_RETRY_AFTER = 600
#: The refusal of a patch quotes the whole patched object, which may be a Secret.
_QUOTED_OBJECT = re.compile(r'(?<=patch: )Invalid value: "(?:[^"\\]++|\\.)*+": ')


class Unreachable(FeedError):
    """There was no whole answer. A write may or may not have happened."""


class APIError(FeedError):
    """The server refused. `code` is the HTTP status; `reason` and `causes` come from its `Status`, if it sent one."""

    def __init__(self, message: str, code: int, reason: str = "", causes: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.causes = causes


class Denied(APIError, NeedsAttention):
    """401 or 403."""


class Invalid(APIError, NeedsAttention):
    """400 or 422: asking again won't help."""


class NotFound(APIError):
    """404: there is no such object, or no such resource."""


class Conflict(APIError):
    """409: the version or uid is not the current one, or another manager owns a field."""


class AlreadyExists(APIError):
    """409: the name is taken."""


class Expired(APIError):
    """410: the version or the continue token is too old."""


_BY_CODE = {400: Invalid, 401: Denied, 403: Denied, 404: NotFound, 409: Conflict, 410: Expired, 422: Invalid}


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct, rename="camel"):
    causes: list[_Cause] | None = None
    retry_after_seconds: int = 0


class _Status(msgspec.Struct):
    code: int = 0
    reason: str = ""
    message: str = ""
    details: _Details | None = None


def refusal(action: str, body: bytes, code: int = 0, headers: Mapping[str, str] | None = None) -> APIError:
    """The error for an HTTP answer, or without `code` for the `Status` of a watch's ERROR event."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except (ValueError, RecursionError):
        text = body[:200].decode(errors="replace").strip()
        status = _Status(message="the answer is a web page, as from a proxy" if text.startswith("<") else text)
    if 300 <= code < 400 and (location := (headers or {}).get("location", "").partition("?")[0]):
        status.message = f"redirected to {location[:200]}; if that is the cluster, make it the kubeconfig's server"
    code, details = code or status.code, status.details or _Details()
    summary = " ".join(filter(None, [f"cannot {action}: {code}", status.reason]))
    explanation = "" if status.message == status.reason else " ".join(_QUOTED_OBJECT.sub("", status.message).split())
    cls = AlreadyExists if status.reason == "AlreadyExists" else _BY_CODE.get(code, APIError)
    causes = tuple(cause.reason for cause in details.causes or ())
    error = cls(printable(f"{summary}: {explanation}" if explanation else summary), code, status.reason, causes)
    asked = max(asked_pause(headers or {}), details.retry_after_seconds)
    error.retry_after = max(error.retry_after, min(asked, MAX_RETRY_AFTER))
    return error
