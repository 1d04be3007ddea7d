import codecs
from collections.abc import Iterable
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from cachewatch import ConfigError, juju
from cachewatch.base import Count, PathLike, Secret
from cachewatch.daemon._config import load_config

SAVED = '[sources.saved]\ntype = "file"\npath = "deltas.jsonl"\n'
JUJU = '[sources.prod]\ntype = "juju"\nendpoints = ["127.0.0.1:1"]\nuser = "admin"\npassword_file = "password"\n'


@pytest.fixture
def load(tmp_path):
    (tmp_path / "deltas.jsonl").write_text("")
    (tmp_path / "password").write_text("s3cret\n")

    def load(content, *arguments):
        path = tmp_path / "cachewatch.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, *arguments)

    return load


def test_defaults_are_the_documented_ones(load):
    config = load(SAVED)
    assert (config.server.listen, config.cache["max_staleness"], config.log["log_level"]) == (
        "127.0.0.1:9470",
        "5m",
        "info",
    )


def test_common_keys_reach_the_source(load):
    [configured] = load(JUJU + 'required = false\nidle_timeout = "1m30s"\nrestart_max = 2\nreveal = ["a*"]').sources
    source = configured.built
    assert (source.name, source.required, source.idle_timeout, source.restart_max) == ("prod", False, 90, 2)
    assert source.reveal == ("a*",)


def test_paths_in_the_file_start_at_the_file_and_those_in_flags_here(load, tmp_path):
    text = 'listen = "unix:socket"\nstate_dir = "state"\n' + SAVED
    config = load(text)
    assert (config.server.listen, config.cache["state_dir"]) == (f"unix:{tmp_path}/socket", tmp_path / "state")
    assert load(text, {}, {"state_dir": "mine", "listen": None}).cache["state_dir"] == Path.cwd() / "mine"


def test_source_flags_add_sources_under_free_names(load, tmp_path):
    for name in ("saved.json", "my status (1).json"):
        (tmp_path / name).write_text("[]")
    config = load(SAVED, {"file": [str(tmp_path / "saved.json"), str(tmp_path / "my status (1).json")]})
    assert [source.name for source in config.sources] == ["saved", "saved-2", "my-status-1"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(load, tmp_path, encoding, newline):
    text = '# café\nstate_dir = "état"\n' + SAVED
    assert load(text.replace("\n", newline).encode(encoding)).cache["state_dir"] == tmp_path / "état"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", ["no source", "[sources.NAME]"]),
        ('listn = "x"\n' + SAVED, ["listn: unknown key", '"listen"']),
        ('Max-Staleness = "5m"\n' + SAVED, ["Max-Staleness: unknown key", '"max_staleness"']),
        ("listen = 9470\n" + SAVED, ["listen: expected an address"]),
        ('listen = "nowhere"\n' + SAVED, ["listen: expected HOST:PORT"]),
        ('listen = "0.0.0.0:9470"\n' + SAVED, ["listen: 0.0.0.0:9470 is not a loopback address", "token_file"]),
        ('max_staleness = "soon"\n' + SAVED, ["max_staleness: expected a duration", "soon"]),
        ("max_staleness = true\n" + SAVED, ["max_staleness: expected a duration"]),
        ("max_connections = 0\n" + SAVED, ["max_connections: expected 1 or more"]),
        ('log_level = "warn"\n' + SAVED, ["log_level: expected one of", '"warning"']),
        ('token_file = "absent"\n' + SAVED, ["token_file: cannot read", "absent"]),
        ('token_file = "deltas.jsonl"\n' + SAVED, ["token_file:", "holds no token"]),
        ('state_dir = "password"\n' + SAVED, ["state_dir:", "not a directory"]),
        (SAVED + 'listen = "127.0.0.1:1"', ["sources.saved.listen", "top of the file"]),
        ('[sources]\ntype = "file"', ["sources:", "[sources.NAME]"]),
        ('[[sources]]\ntype = "file"', ["sources:", "[sources.NAME]"]),
        ("[sources.a]", ['sources.a: the key "type" is missing']),
        ('[sources.a]\ntype = "jujo"', ["sources.a.type: expected one of", '"juju"']),
        ('[sources.a]\ntype = "file"', ['sources.a: the key "path" is missing']),
        (SAVED.replace("path", "pth"), ["sources.saved.pth: unknown key", '"path"']),
        (SAVED.replace("deltas", "absent"), ["sources.saved.path: cannot read", "absent.jsonl"]),
        (SAVED.replace("saved", '"a b"'), ['sources."a b": name: expected']),
        (SAVED + 'follow = "yes"', ["sources.saved.follow: expected true or false"]),
        (SAVED + "reveal = { a = 1 }", ["sources.saved.reveal: expected a list, got a table"]),
        (SAVED + 'reveal = "a"', ["sources.saved.reveal: expected a list"]),
        (SAVED + 'reveal = ["a", 1]', ["sources.saved.reveal[1]: expected a string"]),
        (SAVED + 'restart_max = "1ms"', ["sources.saved.restart_max: expected at least restart_min"]),
        (JUJU + 'password = "s3cret"', ["sources.prod.password:", "password_file"]),
        (JUJU + "password = s3cret", ["not valid TOML", "line 6"]),
        ('[sources.a]\ntype = "demo"\nmode = "pol"', ["sources.a.mode", '"poll"']),
        (JUJU + 'mode = "pol"', ["sources.prod.mode", '"poll"']),
        (JUJU + 'max_message_size = "big"', ["sources.prod.max_message_size: expected a number of bytes"]),
        (JUJU + 'ca_cert_file = "absent"', ["sources.prod.ca_cert_file: cannot read"]),
        (JUJU + 'ca_cert = "s3cret"', ["sources.prod.ca_cert: unknown key", '"ca_cert_file"']),
        ("[pools.a]\nresources.slots = { limt = 1 }", ["pools.a.resources.slots.limt: unknown key", '"limit"']),
        ("```toml\n" + SAVED + "```", ["Markdown fence"]),
        ("max_staleness = 5m", ["line 1", "need quotes"]),
        ("listen = \u201cx\u201d", ["curly quotes"]),
        ("listen: x", ["key = value"]),
        ('state_dir = "C:\\Users"', ["single quotes"]),
        ("a = " + "[" * 100_000, ["not valid TOML"]),
        (codecs.BOM_UTF8 + b"\n# caf\xe9\n", ["line 2 is not valid UTF-8"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_config_names_the_file_the_key_and_what_was_expected(load, tmp_path, content, words):
    with pytest.raises(ConfigError) as caught:
        load(content)
    message = str(caught.value)
    assert message.startswith(f"{tmp_path}/cachewatch.toml: ")
    assert all(word in message for word in words), message
    assert "s3cret" not in message


def test_a_new_parameter_is_a_key_of_the_file_with_no_more_said(load, tmp_path, monkeypatch):
    def __init__(
        self, name: str, *, shards: Count = 1, notes: Iterable[PathLike] = (), pin: Secret = "", at: slice | None = None
    ):
        self.given = shards, notes

    monkeypatch.setattr(juju, "Source", type("Source", (), {"__init__": __init__}), raising=False)
    table = '[sources.a]\ntype = "juju"\n'
    assert load(table + 'shards = 2\nnotes = ["a"]').sources[0].built.given == (2, (tmp_path / "a",))
    for line, words in [
        ("shards = 0", "shards: expected 1 or more"),
        ('pin = "1"', "unknown key"),
        ("at = 1", "unknown key"),
    ]:
        with pytest.raises(ConfigError, match=words):
            load(table + line)


KEYS = [
    *("listen", "max_staleness", "token_file", "tls_cert_file", "state_dir", "log_level", "allowed_hosts", "sources"),
    *("type", "path", "reveal", "idle_timeout", "max_message_size", "models", "status_interval", "ca_cert_file"),
]
VALUES = [
    *("0", "-1", "nan", "inf", "1e999", "0x" + "f" * 5000, "true", "1979-05-27", "[]", "[[1]]", "{}", "{a = 1}"),
    *('""', '"\\u0000"', '"~nobody-here"', '"."', '"unix:"', '"off"', '"' + "x" * 5000 + '"'),
]
LINES = st.builds("{} = {}\n".format, st.sampled_from(KEYS), st.sampled_from(VALUES))


@settings(max_examples=400, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.one_of(LINES.map(lambda line: line + SAVED), LINES.map(SAVED.__add__), LINES.map(JUJU.__add__), st.binary()))
@pytest.mark.slow
def test_any_file_loads_or_is_refused_with_our_own_error(load, content):
    try:
        assert load(content).sources
    except ConfigError as error:
        assert "cachewatch.toml" in str(error)
