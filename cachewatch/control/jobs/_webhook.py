"""The handler that posts a job's input to a URL."""

import math
import ssl
from pathlib import Path

import attrs
import msgspec
import trio

from cachewatch import net
from cachewatch._files import read_tokens

from ._context import JobContext
from ._job import Job, JobFailed

_KEPT_ANSWER = 500
_ANSWER_TIMEOUT = 5


@attrs.frozen
class Webhook:
    """The URL may be a secret, so no message holds it."""

    url: str = attrs.field(repr=False)
    token_file: Path | None = None
    tls: ssl.SSLContext | None = None

    async def __call__(self, job: Job, context: JobContext) -> str:
        headers = {"Content-Type": "application/json", "Idempotency-Key": job.id}
        if self.token_file is not None:
            headers["Authorization"] = f"Bearer {read_tokens(self.token_file)[0]}"
        body = msgspec.json.encode(job.input)
        try:
            async with (
                net.HTTPClient(tls=self.tls, proxy=net.proxy_from_environment(self.url)) as client,
                client.stream("POST", self.url, headers=headers, content=body, timeout=math.inf) as response,
            ):
                if 200 <= response.status < 300:
                    return f"the webhook answered {response.status}"
                reason = b""
                with trio.move_on_after(_ANSWER_TIMEOUT):
                    reason = (await response.receive())[:_KEPT_ANSWER]
        except net.NetworkError as error:
            raise JobFailed(f"the webhook failed: {error}") from error
        raise JobFailed(f"the webhook answered {response.status}: {reason.decode(errors='replace')}".rstrip(": \n"))
