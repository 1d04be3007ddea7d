"""A request as the API server reads it, with its selectors, and the refusals that become a `Status`."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import attrs

from cachewatch.base import BadQuery, page_token, read_page_token
from cachewatch.cache import Requirement, as_text, at, parse_labels
from cachewatch.kubernetes import version_number

from .._routing import RETRY, Headers, Parameters, Request, Response, json_response

#: The API server's own limit.
MAX_BODY_SIZE = 3 * 2**20
READS = ("get", "list", "watch")
_VERBS = {"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_REASONS = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    409: "Conflict",
    410: "Expired",
    413: "RequestEntityTooLarge",
    415: "UnsupportedMediaType",
    422: "Invalid",
    429: "TooManyRequests",
    500: "InternalError",
    503: "ServiceUnavailable",
    504: "Timeout",
}
_TERMS = re.compile(r"(?:[^,\\]|\\.|\\$)+", re.DOTALL)
_TERM = re.compile(r"(.*?)(!=|==|=)((?:[^=\\]|\\[\\,=])*)", re.DOTALL)
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")

_EVENT_SUBJECT = ("kind", "namespace", "name", "uid", "apiVersion", "resourceVersion", "fieldPath")
#: The selectable fields of the built-in resources in Kubernetes 1.34, besides the name and namespace.
SELECTABLE = {
    "pods": (
        *("spec.nodeName", "spec.host", "spec.restartPolicy", "spec.schedulerName", "spec.serviceAccountName"),
        *("spec.hostNetwork", "status.phase", "status.podIP", "status.podIPs", "status.nominatedNodeName"),
    ),
    "events": (
        *(f"involvedObject.{each}" for each in _EVENT_SUBJECT),
        "reason",
        "reportingComponent",
        "source",
        "type",
    ),
    "events.events.k8s.io": (
        *(f"regarding.{each}" for each in _EVENT_SUBJECT),
        "reason",
        "reportingController",
        "type",
    ),
    "namespaces": ("status.phase",),
    "nodes": ("spec.unschedulable",),
    "secrets": ("type",),
    "services": ("spec.clusterIP", "spec.type"),
    "replicationcontrollers": ("status.replicas",),
    "jobs.batch": ("status.successful",),
    "certificatesigningrequests.certificates.k8s.io": ("spec.signerName",),
    "clustertrustbundles.certificates.k8s.io": ("spec.signerName",),
    "resourceslices.resource.k8s.io": ("spec.nodeName", "spec.driver"),
}
#: Where a field is not simply its path: the paths to try in turn, and then what it reads if they are all unset.
_READ_AS = {
    "spec.host": ("spec.nodeName", ""),
    "spec.hostNetwork": ("spec.hostNetwork", "false"),
    "spec.unschedulable": ("spec.unschedulable", "false"),
    "status.podIPs": ("",),  # the server takes it, but never gives it a value
    "status.replicas": ("status.replicas", "0"),
    "status.successful": ("status.succeeded", "0"),
    "source": ("source.component", "reportingComponent", ""),
}


class StatusError(Exception):
    """A refusal that the API server would give too, or that is the daemon's own to give."""

    def __init__(
        self, code: int, message: str, headers: Headers = (), *, reason: str | None = None, **details: object
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = _REASONS.get(code, "") if reason is None else reason
        self.headers = headers or (RETRY if code in (503, 504) else ())
        self.details = details

    def status(self) -> dict[str, Any]:
        head = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "message": str(self)}
        details = {"details": self.details} if self.details else {}
        return {**head, "reason": self.reason, **details, "code": self.code}

    def response(self) -> Response:
        return json_response(self.status(), self.code, self.headers)


class Unanswerable(StatusError):
    """The cache can't answer this, though the API server may."""


def not_found(resource: str, name: str, headers: Headers = ()) -> StatusError:
    plural, _, group = resource.partition(".")
    details: dict[str, Any] = {"name": name, **({"group": group} if group else {}), "kind": plural}
    return StatusError(404, f'{resource} "{name}" not found', headers, **details)


def too_old(version: int, oldest: int) -> StatusError:
    return Unanswerable(410, f"too old resource version: {version} ({oldest})")


def too_new(version: int, current: int) -> StatusError:
    message = f"Timeout: Too large resource version: {version}, current: {current}"
    cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
    return Unanswerable(504, message, causes=[cause], retryAfterSeconds=1)


class FieldTerm(NamedTuple):
    field: str
    value: str
    negated: bool

    def holds(self, resource: str, along: Callable[[tuple[str, ...]], Any]) -> bool:
        """`along` gives as much of an object, as plain data, as a path may reach."""
        *paths, text = (_READ_AS.get(self.field) if resource in SELECTABLE else None) or (self.field, "")
        for path in paths:
            if (found := at(along(tuple(path.split("."))), path)) not in (None, ""):
                text = as_text(found)
                break
        return (text == self.value) != self.negated


def key_fields(resource: str, *, namespaced: bool, built_in: bool) -> tuple[str, ...]:
    """Which of the name and namespace a selector may name. A built-in without fields of its own always takes both."""
    takes_namespace = namespaced or (built_in and resource not in SELECTABLE)
    return ("metadata.name", "metadata.namespace") if takes_namespace else ("metadata.name",)


def parse_fields(selector: str) -> tuple[FieldTerm, ...]:
    terms = []
    for text in _TERMS.findall(selector):
        if not (match := _TERM.fullmatch(text)):
            raise StatusError(400, f"invalid selector: '{selector}'; can't understand '{text}'")
        terms.append(FieldTerm(match[1], re.sub(r"\\(.)", r"\1", match[3]), match[2] == "!="))
    return tuple(terms)


@attrs.frozen(kw_only=True)
class Call:
    """What is asked, in the terms of RBAC. For a path that names no resource, the verb is the method in lower case."""

    source: str
    #: What follows the source's name, as it was sent.
    path: str
    verb: str
    parameters: Parameters
    group: str = ""
    version: str = ""
    resource: str = ""
    subresource: str = ""
    #: For a Namespace, its own name.
    namespace: str = ""
    #: For a list or watch, the one name that its field selector allows.
    name: str = ""
    label_selector: str = ""
    field_selector: str = ""

    @property
    def segments(self) -> list[str]:
        return unquote(self.path).strip("/").split("/")

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def kind_name(self) -> str:
        """The cache's name for the resource."""
        return f"{self.resource}.{self.group}" if self.group else self.resource

    def option(self, name: str) -> str:
        return next(iter(self.parameters.all(name)), "")

    def flag(self, name: str) -> bool | None:
        given = self.parameters.all(name)
        return given[0].lower() not in ("0", "false") if given else None

    def integer(self, name: str) -> int:
        if (text := self.option(name)) and not _INTEGER.fullmatch(text):
            raise StatusError(400, f'strconv.ParseInt: parsing "{text}": invalid syntax')
        return int(text or 0)

    def labels(self) -> tuple[Requirement, ...]:
        try:
            return parse_labels(self.label_selector)
        except BadQuery as error:
            raise StatusError(400, f"unable to parse requirement: {error.problem}") from None


def read_call(request: Request) -> Call:
    source, _, rest = request.path.removeprefix("/k8s/").partition("/")
    return parse_call(unquote(source), request.method, f"/{rest}", request.query)


def parse_call(source: str, method: str, path: str, query: Parameters | str) -> Call:
    parameters = Parameters(query) if isinstance(query, str) else query
    call = Call(source=source, path=path, verb=method.lower(), parameters=parameters)
    match call.segments:
        case ["api", version, *parts] if parts:
            group = ""
        case ["apis", group, version, *parts] if parts:
            pass
        case _:
            return call
    verb, namespace = _VERBS.get(method, ""), ""
    if parts[0] in ("watch", "proxy") and len(parts) > 1:  # the old form, with the verb in the path
        verb, *parts = parts
        verb = verb if method in ("GET", "HEAD") else "proxy"
    if parts[0] == "namespaces" and len(parts) > 1:
        namespace = parts[1]
        parts = parts[2:] if len(parts) > 2 and parts[2] not in ("status", "finalize") else parts
    resource, name, subresource, *_ = (*parts, "", "")
    if not name and verb in ("get", "delete"):
        verb = "deletecollection" if verb == "delete" else "watch" if call.flag("watch") else "list"
    labels = fields = ""
    if verb in ("list", "watch", "deletecollection"):
        labels, fields = call.option("labelSelector"), call.option("fieldSelector")
    if not name and verb in ("list", "watch"):
        names = (term.value for term in parse_fields(fields) if term.field == "metadata.name" and not term.negated)
        name = next((each for each in names if each not in (".", "..") and not {"/", "%"} & set(each)), "")
    where: dict[str, Any] = {"group": group, "version": version, "resource": resource, "subresource": subresource}
    return attrs.evolve(
        call, verb=verb, namespace=namespace, name=name, label_selector=labels, field_selector=fields, **where
    )


class Start(NamedTuple):
    """Where a read starts, by the API's table of versions."""

    version: int = 0
    match: Literal["any", "not older", "exact"] = "any"
    #: For a later page of a list: the last key that was given.
    after: tuple[str, str] | None = None
    #: For a watch: it begins with the objects that there are.
    initial: bool = False


def read_start(call: Call) -> Start:
    text, match, token = map(call.option, ("resourceVersion", "resourceVersionMatch", "continue"))
    if call.verb != "get":
        _check_options(call, text, match, token)
    if token and call.verb == "list":
        if text not in ("", "0"):
            raise StatusError(400, "specifying resource version is not allowed when using continue")
        return _read_token(token)
    if (version := version_number(text or "0")) is None:
        raise StatusError(400, f'invalid resource version: resourceVersion: Invalid value: "{text}"')
    if call.verb == "watch":
        initial = call.flag("sendInitialEvents")
        initial = not version if initial is None else initial
        return Start(version, "any" if not version else "not older" if initial else "exact", initial=initial)
    is_exact = call.verb == "list" and (match == "Exact" or (not match and call.integer("limit") > 0))
    return Start(version, "any" if not version else "exact" if is_exact else "not older")


def _check_options(call: Call, version: str, match: str, token: str) -> None:
    streams = call.flag("sendInitialEvents") is not None
    if call.verb == "watch":
        rules: dict[str, object] = {
            "sendInitialEvents requires setting resourceVersionMatch to NotOlderThan": streams
            and match != "NotOlderThan",
            "resourceVersionMatch is forbidden for watch unless sendInitialEvents is provided": match and not streams,
        }
    else:
        rules = {
            "resourceVersionMatch is forbidden unless resourceVersion is provided": match and not version,
            'resourceVersionMatch must be "Exact" or "NotOlderThan"': match not in ("", "Exact", "NotOlderThan"),
            'resourceVersionMatch "exact" is forbidden for resourceVersion "0"': (match, version) == ("Exact", "0"),
            "sendInitialEvents is forbidden for list": streams,
        }
    rules["resourceVersionMatch is forbidden when continue is provided"] = match and token
    for rule, is_broken in rules.items():
        if is_broken:
            field = "resourceVersionMatch" if "resourceVersionMatch" in rule else "sendInitialEvents"
            message = f'ListOptions.meta.k8s.io "" is invalid: {field}: Forbidden: {rule}'
            cause = {"reason": "FieldValueForbidden", "message": f"Forbidden: {rule}", "field": field}
            raise StatusError(422, message, group="meta.k8s.io", kind="ListOptions", causes=[cause])


def make_token(version: int, last: tuple[str, str]) -> str:
    return page_token((version, *last))


def _read_token(token: str) -> Start:
    if (place := read_page_token(token, tuple[int, str, str])) is None:  # it may be the API server's
        raise Unanswerable(400, "invalid continue token: it is not one that this cache gave")
    return Start(place[0], "exact", place[1:])
