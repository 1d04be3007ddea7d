"""The notifications, as a socket in systemd's place receives them."""

import json
import socket
import subprocess
import tempfile

import pytest
import trio

from cachewatch.daemon._daemon import Notifier
from tests.support.daemon import Daemon
from tests.support.waiting import PATIENCE


@pytest.fixture
def systemd():
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(f"{directory}/notify")
        sock.settimeout(PATIENCE)
        yield sock


def receive_until(systemd, start):
    messages = [systemd.recv(4096).decode()]
    while not messages[-1].startswith(start):
        messages.append(systemd.recv(4096).decode())
    return messages


def test_systemd_hears_of_readiness_only_after_the_sync_then_of_reloads_and_the_end(systemd):
    environment = {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "3600000000"}
    with Daemon("--file", "-", stdin=subprocess.PIPE, env=environment) as daemon:
        before = receive_until(systemd, "STATUS=not ready: stdin")
        assert "WATCHDOG=1" in before
        assert "READY=1" not in before
        with daemon.process.stdin as feed:
            feed.write(json.dumps(["application", "change", {"model-uuid": "m", "name": "a"}]))
        receive_until(systemd, "READY=1")
        assert daemon.entities("application")["total"] == 1
        daemon.reload()
        receive_until(systemd, "RELOADING=1\nMONOTONIC_USEC=")
        receive_until(systemd, "READY=1")
    receive_until(systemd, "STOPPING=1")


@pytest.mark.parametrize(("extra", "signs"), [({}, 4), ({"WATCHDOG_PID": "0"}, 0)], ids=["ours", "another's"])
async def test_the_watchdog_is_fed_three_times_a_period(systemd, autojump_clock, extra, signs):
    environment = {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "30000000", **extra}
    notifier = Notifier(environment)
    assert environment == {}
    with trio.move_on_after(31):
        await notifier.feed_watchdog()
    notifier.stopping()
    assert receive_until(systemd, "STOPPING=1")[:-1] == ["WATCHDOG=1"] * signs
