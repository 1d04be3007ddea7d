"""Commands and webhooks, with real processes and sockets."""

import contextlib
import os
import socket
import sys

import pytest
import trio

from cachewatch import juju
from cachewatch.control import Control, open_control
from cachewatch.control.jobs import Command, Webhook
from tests.support.control.hooks import Hook, serving

pytestmark = pytest.mark.slow


@contextlib.asynccontextmanager
async def acting(tmp_path, function):
    control = Control()
    control.handler("act")(function)
    async with open_control(control, store=tmp_path / "store.db"):
        yield control.jobs


async def outcome_of(tmp_path, function, subject="a", input=None):
    async with acting(tmp_path, function) as jobs:
        return await jobs.wait(await jobs.submit("act", subject, input))


def python(tmp_path, script, *arguments):
    return Command([sys.executable, "-S", "-c", script, *arguments], tmp_path)


async def test_a_command_gets_text_as_text(tmp_path):
    script = "import os, sys; print(sys.argv[1], os.environ['CACHEWATCH_JOB_SUBJECT'], sys.stdin.read())"
    job = await outcome_of(tmp_path, python(tmp_path, script, "$HOME; *"), "$(id)", {"name": "`id`"})
    assert (job.state, job.message) == ("success", '$HOME; * $(id) {"name":"`id`"}')


async def test_a_command_that_floods_its_output_and_ignores_its_input_is_reported_in_brief(tmp_path):
    script = "import os; [os.write(1, b'\\xff' * 50_000) for _ in range(200)]; os.write(2, b'the end'); os._exit(3)"
    job = await outcome_of(tmp_path, python(tmp_path, script), input="x" * 200_000)
    assert (job.state, len(job.message) <= 4096) == ("error", True)
    assert "exited with status 3" in job.message and job.message.endswith("the end")


async def test_a_missing_program_is_named(tmp_path):
    job = await outcome_of(tmp_path, Command([str(tmp_path / "absent")], tmp_path))
    assert job.message.endswith("absent: No such file or directory")


async def test_a_cancel_kills_the_whole_process_group(tmp_path):
    os.mkfifo(tmp_path / "alive")
    script = (
        "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "pipe = os.open('alive', os.O_WRONLY)\n"
        "os.fork() or os.write(pipe, b'up'); time.sleep(280)"
    )
    async with acting(tmp_path, python(tmp_path, script)) as jobs:
        job = await jobs.submit("act", "a")
        async with await trio.open_file(tmp_path / "alive", "rb", buffering=0) as pipe:
            assert await pipe.read(2) == b"up"
            await jobs.cancel(job)
            assert (await jobs.wait(job)).state == "cancelled"
            with trio.fail_after(120):
                assert await pipe.read(1) == b""  # no process holds it open any more


async def test_a_webhook_gets_the_input_and_the_token(tmp_path):
    (tmp_path / "token").write_text("t0ken\n")
    with serving(Hook) as hook:
        job = await outcome_of(tmp_path, Webhook(hook.url, tmp_path / "token"), input={"name": "mysql/0"})
    [(headers, body)] = hook.received
    assert (headers["Idempotency-Key"], headers["Authorization"], body) == (job.id, "Bearer t0ken", {"name": "mysql/0"})
    assert (job.state, job.message) == ("success", "the webhook answered 200")


async def test_a_webhook_that_hangs_up_fails_without_showing_its_path(tmp_path, nursery):
    async def hang_up(stream):
        await stream.aclose()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, hang_up, listeners)
    job = await outcome_of(tmp_path, Webhook(f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/s3cret"))
    assert (job.state, "127.0.0.1" in job.message, "s3cret" in job.message) == ("error", True, False)


async def test_a_command_is_not_given_the_password_of_a_source(tmp_path, monkeypatch):
    monkeypatch.setenv("PROD_PASSWORD", "hunter2")
    monkeypatch.setenv("PAGER_ROUTE", "ops")
    control = Control()
    control.handler("act")(python(tmp_path, "import os; print(os.getenv('PROD_PASSWORD'), os.getenv('PAGER_ROUTE'))"))
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        endpoints = [f"127.0.0.1:{nobody.getsockname()[1]}"]
        source = juju.Source("prod", endpoints=endpoints, user="admin", password_env="PROD_PASSWORD")
        async with open_control(control, source, store=tmp_path / "store.db"):
            assert (await control.jobs.wait(await control.jobs.submit("act", "a"))).message == "None ops"
