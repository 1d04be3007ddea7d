"""Requests, replies and errors as they go over the wire."""

import msgspec

from ._release import Json

# An object, or pieces of one that is already encoded.
Response = Json | list[bytes]


class Request(msgspec.Struct, rename="kebab"):
    request_id: int = 0
    type: str = ""
    version: int = 0
    id: str = ""
    request: str = ""
    params: Json = {}


class Refusal(Exception):
    """A refusal, as the client will see it."""

    def __init__(self, message: str, code: str = "", info: Json | None = None) -> None:
        super().__init__(message)
        self.message, self.code, self.info = message, code, info


def denied() -> Refusal:
    return Refusal("permission denied", "unauthorized access")


def redirected(whereabouts: Json | None) -> Refusal:
    return Refusal("redirection to alternative server required", "redirection required", whereabouts)


def unimplemented(message: str) -> Refusal:
    return Refusal(message, "not implemented")


def decode_request(message: str) -> Request | None:
    """None for anything that is not a current envelope."""
    try:
        # Go matches keys in any case, and python-libjuju counts on it.
        fields = msgspec.json.decode(message, type=Json)
        request = msgspec.convert({key.lower(): value for key, value in fields.items() if value is not None}, Request)
    except msgspec.DecodeError:
        return None
    return request if request.request_id > 0 else None


def encode_reply(request: Request, response: Response | Refusal) -> bytes:
    if isinstance(response, Refusal):
        fields = {"error": response.message, "error-code": response.code, "error-info": response.info}
        present = {key: value for key, value in fields.items() if value}
        return msgspec.json.encode({"request-id": request.request_id, **present, "response": {}})
    pieces = response if isinstance(response, list) else [msgspec.json.encode(response)]
    return b"".join([b'{"request-id":%d,"response":' % request.request_id, *pieces, b"}"])
