"""Tells systemd how the daemon is doing, by the protocol of sd_notify(3). Does nothing outside systemd."""

import logging
import os
import socket
import time
from collections.abc import MutableMapping

import trio

from cachewatch.base import printable

log = logging.getLogger("cachewatch.daemon")


class Notifier:
    def __init__(self, environ: MutableMapping[str, str] = os.environ) -> None:
        # Taken out of the environment, so that the commands we run cannot speak for us.
        address = environ.pop("NOTIFY_SOCKET", "")
        microseconds = environ.pop("WATCHDOG_USEC", "")
        watched = environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = int(microseconds) / 1e6 if watched and microseconds.isdecimal() else 0
        self._status = ""

    def ready(self) -> None:
        self._send("READY=1")

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._send(f"STATUS={printable(text)[:1000]}")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """Runs on the loop, so the signs of life stop when the loop hangs, and not when an upstream does."""
        while self._address and self._watchdog:
            self._send("WATCHDOG=1")
            await trio.sleep(self._watchdog / 3)

    def _send(self, message: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.setblocking(False)
                sock.sendto(message.encode(), self._address)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
