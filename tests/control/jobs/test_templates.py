"""Webhooks and commands as a config file gives them: fields, headers, secrets and what is retried."""

import contextlib
import json
import sys
import time
from email.utils import formatdate

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import open_control
from cachewatch.daemon._config import load_config
from tests.support.commands import invoke
from tests.support.control.hooks import Hook, serving
from tests.support.daemon import free_ports

NASTY = '"}, {name} \\ <é>\r\nX-Admin: 1 '
ENTITY = {"name": "web/0", "value": {"message": NASTY, "port": 80, "flag": "--force", "nul": "\0"}}
TRIGGER = '[sources.demo]\ntype = "demo"\n[[triggers]]\nkind = "unit"\naction = "act"\n'


@pytest.fixture
def hook():
    with serving(Hook) as server:
        yield server


def written(directory, keys):
    (directory / "config.toml").write_text(f"[actions.act]\n{keys}\n")
    return directory / "config.toml"


@contextlib.asynccontextmanager
async def configured(directory, keys):
    control = load_config(written(directory, keys)).control.control
    async with open_control(control, store=directory / "store.db"):
        yield control.jobs


async def first_try(directory, keys):
    async with configured(directory, keys) as jobs:
        job = await jobs.submit("act", "a", ENTITY)
        while not (job := await jobs.get(job)).finished and not job.retries:
            await trio.sleep(0.005)
        return job


async def test_fields_stay_text_in_the_body_and_in_headers(tmp_path, hook):
    keys = """
    headers = { X-Message = "<{value.message}>", content-type = "application/vnd.pager+json" }
    body = { text = "{{{name}}}: {value.message}{value.absent}", as = ["{value.port}", "{value.port|json}", 1] }
    """
    job = await first_try(tmp_path, f'webhook = "{hook.url}"' + keys)
    [(headers, body)] = hook.received
    assert (job.state, body) == ("success", {"text": "{web/0}: " + NASTY, "as": ["80", 80, 1]})
    assert job.message == "the webhook answered 200; the job has no value.absent"
    assert headers["X-Message"] == r'<"}, {name} \\ <\xe9>\r\nX-Admin: 1 >'
    assert (headers["X-Admin"], headers.get_all("Content-Type")) == (None, ["application/vnd.pager+json"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_secrets_are_sent_and_never_shown(tmp_path, hook, monkeypatch, caplog, encoding):
    monkeypatch.setenv("PAGER_KEY", "from-the-environment")
    (tmp_path / "url").write_text(f"{hook.url}\r\n", encoding)
    hook.answers = [(403, {}, "/s3cret does not take from-the-environment, nor written-out")]
    keys = """
    webhook = { file = "url" }
    headers = { Authorization = { env = "PAGER_KEY", prefix = "Key " }, X-Key = "written-out" }
    """
    job = await first_try(tmp_path, keys)
    assert hook.received[0][0]["Authorization"] == "Key from-the-environment"
    assert job.message == "the webhook answered 403: /<redacted> does not take <redacted>, nor <redacted>"
    assert "from-the" not in caplog.text


async def test_a_login_in_the_url_is_redacted_as_it_was_sent_and_the_log_keeps_the_status(tmp_path, hook, caplog):
    hook.answers = [(401, {}, "not Basic bWU6cEBzc3dvcmQ=, which is p@ssword" + "." * 400)]
    job = await first_try(tmp_path, f'webhook = "{hook.url.replace("//", "//me:p%40ssword@")}"')
    assert hook.received[0][0]["Authorization"] == "Basic bWU6cEBzc3dvcmQ="
    assert job.message.rstrip(".") == "the webhook answered 401: not Basic <redacted>=, which is <redacted>"
    assert "the webhook answered 401" in caplog.text


async def test_a_command_is_not_given_a_webhooks_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGER_URL", "http://127.0.0.1:1/s3cret")
    keys = 'command = ["sh", "-c", "echo ${PAGER_URL-unset}"]\n[actions.page]\nwebhook.env = "PAGER_URL"'
    assert (await first_try(tmp_path, keys)).message == "unset"


@pytest.mark.parametrize(("status", "retries"), [(307, 0), (400, 0), (404, 0), (408, 1), (429, 1), (500, 1), (503, 1)])
async def test_only_an_answer_that_may_pass_is_retried(tmp_path, hook, status, retries):
    hook.answers = [(status, {"Location": "/elsewhere", "Retry-After": "600"}, "not today")]
    job = await first_try(tmp_path, f'webhook = "{hook.url}"')
    assert (job.retries, job.message, len(hook.received)) == (retries, f"the webhook answered {status}: not today", 1)


@pytest.mark.parametrize(("asked", "pause"), [("600", 600), (900, 900), ("9" * 30, 3600)])
async def test_retry_after_is_seconds_or_a_date_and_a_repeat_has_the_same_key(tmp_path, hook, asked, pause):
    began = time.time()
    hook.answers = [(429, {"Retry-After": asked if isinstance(asked, str) else formatdate(began + asked)}, "")]
    job = await first_try(tmp_path, f'webhook = "{hook.url}"')
    assert began + pause - 1 <= job.retry_at <= time.time() + pause + 1
    async with configured(tmp_path, f'webhook = "{hook.url}"') as jobs:
        assert (await jobs.wait(await jobs.retry(job))).state == "success"
    assert [headers["Idempotency-Key"] for headers, _ in hook.received] == [job.id] * 2


async def test_a_refused_connection_is_retried(tmp_path):
    assert (await first_try(tmp_path, f'webhook = "http://127.0.0.1:{free_ports(1)[0]}"')).retries >= 1


@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [
        ('"{name}", "{}", { field = "name" }, { field = "value.message" }', ["{name}", "{}", "web/0", NASTY]),
        ('"--", { field = "job.subject" }, { field = "value.flag" }', ["--", "a", "--force"]),
        ('{ field = "value.flag" }', "could pass for an option"),
        ('"--", "rm", { field = "value.flag" }', "could pass for an option"),
        ('{ field = "value.absent" }', "the job has no value.absent"),
        ('{ field = "value.nul" }', "holds a NUL"),
    ],
)
async def test_a_field_is_one_argument_and_never_an_option(tmp_path, arguments, outcome):
    echo = f'"{sys.executable}", "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))"'
    job = await first_try(tmp_path, f"retries = 3\ncommand = [{echo}, {arguments}]")
    if isinstance(outcome, list):
        assert json.loads(job.message) == outcome
    else:
        assert (job.state, outcome in job.message) == ("error", True)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('body.text = "{nmae}"', 'body: unknown field "nmae".*"name"'),
        ('body.text = "{workload_status.message}"', 'as in "value.workload_status.message"'),
        ('body.text = "{job.subjct}"', 'no field "subjct"'),
        ('body.text = "{name.first}"', "has no parts"),
        ('body.text = "{{ name }}"', "write {name}"),
        ('body.text = "{name"', "has no partner"),
        ('body.text = "it is {value|json}"', "stands alone"),
        ("body = '{\"text\": {name}}'", "a field stands within a string"),
        ('headers."X Y" = "a"', "can't be the name"),
        ('headers.X = "a\\nb"', "line break"),
        ('headers.X = { env = "CACHEWATCH_TEST_ABSENT" }', "CACHEWATCH_TEST_ABSENT is empty or not set"),
        ('headers.X = { file = "absent" }', "cannot read"),
        ('headers.X = { file = "config.toml" }', "one line"),
        ("headers.X = {}", 'either "file" or "env"'),
    ],
)
def test_a_slip_in_a_webhook_is_named(tmp_path, keys, problem):
    with pytest.raises(ConfigError, match=problem):
        load_config(written(tmp_path, f'webhook = "http://127.0.0.1:1"\n{keys}'))


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('command = ["echo", { field = "value.workload_status.mesage" }]', 'did you mean "message"'),
        ('webhook = "http://127.0.0.1:1"\nbody = ["{value.machin_id}"]', 'did you mean "machine_id"'),
        ('command = [{ field = "name" }]', "only its arguments can be fields"),
    ],
)
def test_check_knows_the_fields_of_the_triggers_kind(tmp_path, keys, problem):
    assert problem in invoke("check", written(tmp_path, f"{keys}\n{TRIGGER}"), code=2).stderr
