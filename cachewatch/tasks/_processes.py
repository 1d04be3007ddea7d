"""What it takes to run another program in a process group of its own."""

import contextlib
import os

import trio


async def keep_tail(stream: trio.abc.ReceiveStream, tail: bytearray, most: int) -> None:
    """Read a stream to its end, so that a full pipe never stops the program, and keep its last bytes."""
    async for chunk in stream:
        tail += chunk
        del tail[:-most]


def signal_group(process: trio.Process, number: int) -> None:
    """Signal a process and those that it started, if any is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
