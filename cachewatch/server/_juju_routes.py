"""The answers to `/v1/summaries` and `/v1/report`."""

import functools
from collections.abc import Iterable, Iterator

import attrs

from cachewatch.base import encode_json
from cachewatch.cache import Freshness
from cachewatch.juju import views
from cachewatch.juju.views import ModelData, Summary
from cachewatch.pipeline import Engine
from cachewatch.reading import Listing

from ._routing import Request, Response, Send, moment_of

_ROWS_PER_SLICE = 200
_PIECE_SIZE = 128 * 1024
_BYTES_PER_SEND = 32 * 1024


async def summaries(engine: Engine, request: Request) -> Response:
    one = request.query.one
    steps = views.read_summaries(engine.state, one("source"), one("scope"), one("user"), request.query.flag("fresh"))
    return _streamed(engine, _summary_pieces(engine, await engine.in_slices(steps)))


async def report(engine: Engine, request: Request) -> Response:
    state, source, scope = engine.state, request.query.one("source"), request.query.one("scope")
    with state.lock:
        freshness = views.assess_models(state, source, scope, fresh=request.query.flag("fresh"))
        models = views.models_in(views.select_models(state, source, scope))
        # A replica may lack a kind. Once the answer has begun, it is too late to say so.
        for data in {data.source.name: data for data in models if data.row is not None}.values():
            views.prepare_entry(data, stale=False)
        return _streamed(engine, _report_pieces(engine, models, freshness, state.revision))


def _summary_pieces(engine: Engine, summaries: Listing[Summary]) -> Iterator[bytes]:
    yield b'{"items":['
    for position, summary in enumerate(summaries):
        item = attrs.asdict(summary, recurse=False) | {"hash": summary.hash}
        del item["removed"]
        yield (b"," if position else b"") + encode_json(item)
    yield b"]," + _flags(engine, summaries.revision, summaries.stale, summaries.incomplete)


def _report_pieces(engine: Engine, models: list[ModelData], freshness: Freshness, revision: int) -> Iterator[bytes]:
    """Each model is read when its turn comes, so a slow client pins the rows of only one."""
    keys: set[str] = set()
    any_stale = freshness.stale
    yield b'{"models":{'
    for data in models:
        with engine.state.lock:
            if (stale := views.staleness(engine.state, data)) is None:
                continue
            model = views.prepare_entry(data, stale)
        any_stale |= stale
        key = model.key(keys.__contains__)
        yield (b"," if keys else b"") + encode_json(key) + b":" + encode_json(model.head)[:-1]
        keys.add(key)
        for section, rows in model.sections.items():
            yield b',"%b":{' % section.encode()
            first, count = 0, 1
            while first < len(rows):
                piece = encode_json(views.entries(section, rows[first : first + count]))
                yield (b"," if first else b"") + piece[1:-1]
                first += count
                count = min(4 * count, _ROWS_PER_SLICE, count * _PIECE_SIZE // len(piece) + 1)
            yield b"}"
        yield b"}"
    yield b"}," + _flags(engine, revision, any_stale, freshness.incomplete)


def _flags(engine: Engine, revision: int, stale: bool, incomplete: tuple[str, ...]) -> bytes:
    """The end of an answer: only then is it known whether a feed failed meanwhile."""
    flags = {**moment_of(engine), "revision": engine.quote_revision(revision), "stale": stale, "incomplete": incomplete}
    return encode_json(flags)[1:] + b"\n"


def _streamed(engine: Engine, pieces: Iterable[bytes]) -> Response:
    return Response(stream=functools.partial(_send_pieces, engine, pieces), finite=True)


async def _send_pieces(engine: Engine, pieces: Iterable[bytes], send: Send) -> None:
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= _BYTES_PER_SEND:
            await send(bytes(buffer))
            buffer.clear()
        await engine.turns.take()
    await send(bytes(buffer))
