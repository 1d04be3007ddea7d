"""A command and its children end when their daemon dies or stalls."""

import fcntl
import json
import os
import signal
import sys

import pytest

from tests.support.daemon import Daemon
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt its descendants")

# The command, its child and an orphan in a session of its own share one lock, which is free only when all are gone.
STUBBORN = """
import fcntl, os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
lock = open("lock", "w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    open("overlap", "w")
guard = os.getppid()
if os.fork() == 0 and os.fork() == 0:
    os.setsid()
    os.fork() and os._exit(0)
    open("runs", "a", buffering=1).write(f"{guard}\\n")
time.sleep(100)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    (tmp_path / "runs").touch()
    (tmp_path / "config.toml").write_text(
        'store.path = "store.db"\ncapacity.slots = 1\njobs.lease = "4s"\n'
        f'[actions.hang]\ncommand = ["{sys.executable}", "-S", "stubborn.py"]\nattempts = 10\n'
    )
    return tmp_path / "config.toml"


def runs(config):
    return (config.parent / "runs").read_text().split()


def start_one(daemon, config):
    daemon.wait_ready()
    token, body = (
        (config.parent / "cachewatch/token").read_text().strip(),
        json.dumps({"action": "hang", "subject": "a"}),
    )
    assert daemon.get("/v1/jobs", method="POST", token=token, body=body).status == 201
    eventually(lambda: runs(config))


def all_are_gone(config):
    with (config.parent / "lock").open() as lock:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
        except BlockingIOError:
            return False


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_pool_of_one_never_has_two_copies(config, number):
    with Daemon(config) as first:
        start_one(first, config)
        with Daemon(config) as second:
            second.wait_ready()
            before = len(runs(config))
            first.process.send_signal(number)
            try:
                eventually(lambda: len(runs(config)) > before)
            finally:
                first.kill()
            second.kill()
    eventually(lambda: all_are_gone(config))
    assert not (config.parent / "overlap").exists()


def test_a_service_managers_sigterm_does_not_end_the_guard_first(config):
    with Daemon(config) as daemon:
        start_one(daemon, config)
        os.kill(int(runs(config)[-1]), signal.SIGTERM)
    assert all_are_gone(config)
