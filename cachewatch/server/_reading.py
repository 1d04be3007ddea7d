"""Reading one request from a stream, with h11."""

from collections.abc import Awaitable, Callable

import attrs
import h11

from ._messages import HTTPError
from ._plain_head import Head

MAX_HEAD_SIZE = 32 * 1024
MAX_BODY_SIZE = 1024 * 1024


@attrs.define
class RequestReader:
    """Raises `HTTPError` for what is not valid or too large. Deadlines are the caller's."""

    _receive: Callable[[], Awaitable[bytes]]
    _parser: h11.Connection = attrs.field(init=False, factory=lambda: h11.Connection(h11.SERVER, MAX_HEAD_SIZE))

    async def read_head(self, data: bytes) -> Head:
        """`data` is what has arrived of the request so far."""
        received = 0
        while True:
            self._parser.receive_data(data)
            received += len(data)
            if (event := self._next_event()) is not h11.NEED_DATA:
                break
            data = await self._receive()
        # h11 applies the limit only to a head that is still incomplete.
        if received - len(self.unparsed) > MAX_HEAD_SIZE:
            raise _head_too_large()
        assert isinstance(event, h11.Request)
        return Head(event.method, event.target, list(event.headers))

    async def read_body(self) -> bytes:
        body = bytearray()
        while self._parser.their_state is h11.SEND_BODY:
            event = self._next_event()
            if event is h11.NEED_DATA:
                self._parser.receive_data(await self._receive())
            elif isinstance(event, h11.Data):
                body += event.data
                if len(body) > MAX_BODY_SIZE:
                    raise HTTPError(413, "too_large", f"the body exceeds {MAX_BODY_SIZE} bytes")
        return bytes(body)

    def finish(self) -> bool:
        """Skip what has arrived of a body that nobody read, and say whether the request has ended."""
        try:
            while self._parser.their_state is h11.SEND_BODY:
                if self._parser.next_event() is h11.NEED_DATA:
                    return False
        except h11.RemoteProtocolError:
            return False
        return self._parser.their_state is not h11.ERROR

    @property
    def awaits_continue(self) -> bool:
        return self._parser.they_are_waiting_for_100_continue

    @property
    def is_modern(self) -> bool:
        return self._parser.their_http_version == b"1.1"

    @property
    def allows_another(self) -> bool:
        return self.is_modern and self._parser.their_state is h11.DONE

    @property
    def unparsed(self) -> bytes:
        return self._parser.trailing_data[0]

    def _next_event(self) -> object:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise _head_too_large() from error
            # h11 quotes the offending line after a colon, and that line may hold a token.
            problem = str(error).partition(":")[0]
            raise HTTPError(error.error_status_hint, "bad_request", f"not valid HTTP/1.1: {problem}") from error


def _head_too_large() -> HTTPError:
    return HTTPError(431, "too_large", f"the request line and headers exceed {MAX_HEAD_SIZE} bytes")
