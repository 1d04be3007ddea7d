"""Endpoints, TLS, credentials, redirects and settings."""

import pytest

import cachewatch
from cachewatch import ConfigError, juju
from cachewatch.testing import FakeJuju
from tests.support.hosts import names
from tests.support.juju.cache import feeds, synced
from tests.support.juju.fake import source_for
from tests.support.waiting import until


async def first_error(source):
    async with cachewatch.open_cache(source) as cache:
        error = await until(lambda: feeds(cache)["controller"].error)
        assert any(error in line for line in cache.readiness().lines)
        return error


async def test_a_wrong_password_shows_after_one_attempt(caplog):
    async with FakeJuju() as fake:
        error = await first_error(source_for(fake, password="wrong"))
        assert error.startswith("cannot log in as admin: invalid entity name or password")
        assert fake.calls["Login"] == 1


async def test_a_wrong_ca_shows_after_one_attempt_and_no_password_is_sent():
    async with FakeJuju() as fake:
        error = await first_error(source_for(fake, ca_cert=FakeJuju().ca_cert))
        assert "certificate verification failed" in error
        assert fake.endpoints[0] in error
        assert (fake.calls["connect"], fake.calls["Login"]) == (1, 0)


async def test_without_a_ca_a_controller_is_not_trusted():
    async with FakeJuju() as fake:
        assert "set ca_cert_file" in await first_error(source_for(fake, ca_cert=None))


async def test_every_endpoint_that_fails_is_named():
    async with FakeJuju(nodes=2) as fake:
        with fake.faults.outage():
            error = await first_error(source_for(fake))
        assert all(endpoint in error for endpoint in fake.endpoints)


async def test_it_fails_over_to_another_endpoint_and_back():
    async with FakeJuju(nodes=2) as fake, synced(fake) as cache:
        for number, endpoint in enumerate(fake.endpoints):
            with fake.faults.outage(endpoint):
                fake.add_model(f"m{number}")
                await until(lambda number=number: f"m{number}" in names(cache, juju.Model))


async def test_an_endpoint_that_hangs_does_not_hold_up_the_others():
    async with FakeJuju() as fake, FakeJuju() as hanging:
        with hanging.faults.stall("connect"):
            async with synced(fake, endpoints=hanging.endpoints + fake.endpoints) as cache:
                assert [feed.restarts for feed in feeds(cache).values()] == [0, 0]


@pytest.mark.parametrize("inline", [True, False])
async def test_a_redirect_is_followed_with_its_own_ca(inline):
    async with FakeJuju() as old, FakeJuju(name="new") as new:
        model = old.add_model("shop")
        new.add_model("shop", uuid=model.uuid).add_application("moved")
        with old.faults.redirect(new, model, inline=inline):
            async with synced(old, models=["shop"]) as cache:
                assert names(cache, juju.Application) == ["moved"]


async def test_a_loop_of_redirects_ends():
    async with FakeJuju() as fake:
        with fake.faults.redirect(fake):
            assert "redirected more than" in await first_error(source_for(fake))


async def test_a_password_file_is_read_at_each_login(tmp_path):
    file = tmp_path / "password"
    file.write_text("old one\r\n", encoding="utf-16")
    async with FakeJuju(password="old one") as fake, synced(fake, password=None, password_file=file) as cache:
        file.write_text("new one\n")
        fake.add_user("admin", "new one", superuser=True)
        fake.faults.drop_connections()
        fake.add_model("later")
        await until(lambda: "later" in names(cache, juju.Model))


async def test_a_password_can_come_from_the_environment(monkeypatch):
    async with FakeJuju() as fake:
        monkeypatch.setenv("PROD_PASSWORD", fake.password)
        async with synced(fake, password=None, password_env="PROD_PASSWORD") as cache:
            assert names(cache, juju.Model) == ["controller"]


async def test_the_clients_own_files_are_enough(tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))
    monkeypatch.delenv("JUJU_MODEL", raising=False)
    async with FakeJuju(name="prod", password="0123") as prod, FakeJuju(name="lab") as lab:
        prod.write_client_files(tmp_path), lab.write_client_files(tmp_path)
        monkeypatch.setenv("JUJU_CONTROLLER", "lab")
        assert juju.Source.from_client_files().name == "lab"
        async with cachewatch.open_cache(juju.Source.from_client_files("prod")) as cache:
            await cache.ready(timeout=60)
            assert cache.get(juju.Controller, "controller", source="prod").uuid == prod.uuid
        with pytest.raises(ConfigError, match='did you mean "prod"'):
            juju.Source.from_client_files("prdo")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "there is no .*controllers.yaml"),
        ("controllers:\n  a: [\n", "line 3: not valid YAML"),
        ("controllers: 5", "Expected `object"),
        ("a: &x [1]\nb: *y", "line 2: an alias"),
        ("a: " + "[" * 100_000, "line 1: .*nest"),
        ("controllers:\n  prod:\n    uuid: u\n", "no address"),
    ],
    ids=range(6),
)
def test_broken_client_files_are_explained(tmp_path, text, problem):
    if text is not None:
        (tmp_path / "controllers.yaml").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        juju.Source.from_client_files("prod", juju_data=tmp_path, password="x")


@pytest.mark.parametrize(
    ("setting", "value", "problem"),
    [
        ("endpoints", None, "controller"),
        ("endpoints", [], "one or more"),
        ("endpoints", "localhost:1", "a list"),
        ("endpoints", ["localhost:99999"], "HOST:PORT"),
        ("endpoints", ["https://localhost/api"], "HOST:PORT"),
        ("ca_cert", "junk", "PEM"),
        ("ca_cert_file", "/no/such/file", "No such file"),
        ("user", None, "user"),
        ("password_file", "/no/such/file", "No such file"),
        ("password_env", "CACHEWATCH_UNSET", "CACHEWATCH_UNSET is not set"),
        ("mode", "pol", 'did you mean "poll"'),
        ("via", "ssh", '"api" or "cli"'),
        ("models", "shop", "a list"),
        ("poll_interval", 0, "more than zero"),
        ("poll_concurrency", True, "whole number"),
        ("status_interval", "never", '"off" or'),
        ("max_message_size", "big", "64MiB"),
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(setting, value, problem):
    settings = {"endpoints": ["localhost"], "user": "admin"} | ({} if "password" in setting else {"password": "x"})
    with pytest.raises(ConfigError, match=problem) as refusal:
        juju.Source("prod", **settings | {setting: value})
    assert refusal.value.setting == setting


def test_the_identity_follows_the_data_and_holds_no_secret():
    def identity(**settings):
        return juju.Source(
            "a", **{"endpoints": ["localhost"], "user": "u", "password": "hunter2"} | settings
        ).identity()

    assert "hunter2" not in identity()
    assert identity() == identity(password="other") != identity(user="v") != identity(models=["m"])
