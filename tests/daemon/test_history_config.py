"""Whether the daemon keeps history, and where."""

import pytest

from cachewatch.daemon import default_state_dir, load_config
from tests.support.commands import invoke
from tests.support.daemon import Daemon

SOURCE = '[sources.saved]\ntype = "file"\npath = "-"\n'


def written(path, text):
    path.write_text(text + SOURCE)
    return path


def test_the_table_or_the_flag_turns_it_on_and_the_flag_decides(tmp_path):
    plain, kept = written(tmp_path / "a.toml", ""), written(tmp_path / "b.toml", '[history]\nretention = "1d"\n')
    assert load_config(plain).history is None
    assert load_config(plain, {}, {"history": True}).history is not None
    assert load_config(kept, {}, {"history": True}).history.options == {"retention": "1d"}
    assert load_config(kept, {}, {"history": False}).history is None
    assert load_config(None, {"demo": []}).history is not None
    assert load_config(plain, {"demo": []}).history is None


def test_without_a_state_directory_each_config_has_a_place_of_its_own_and_no_warm_start(tmp_path):
    first, second = (load_config(written(tmp_path / name, "[history]\n")) for name in ("a.toml", "b.toml"))
    assert first.history.directory != second.history.directory
    assert first.history.directory.parent == default_state_dir()
    assert first.cache["state_dir"] is None
    assert f"history is kept in {first.history.directory}" in invoke("check", tmp_path / "a.toml").stdout
    assert not first.history.directory.exists()
    assert load_config(written(tmp_path / "c.toml", 'state_dir = "s"\n[history]\n')).history.directory == tmp_path / "s"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[history]\nretension = "1d"\n', 'history.retension: unknown key; did you mean "retention"'),
        ('[history]\nmax_size = "big"\n', "history.max_size"),
        ('[history]\ndirectory = "a.toml"\n', "is not a directory"),
        ("history = true\n", "headed [history]"),
    ],
)
def test_a_bad_table_is_refused_by_its_key(tmp_path, text, message):
    assert message in invoke("check", written(tmp_path / "a.toml", text), code=2).stderr


def test_the_demo_leaves_nothing_behind_unless_it_has_a_state_directory(tmp_path):
    def cause(daemon):
        return [
            item["time"] for item in daemon.get("/v1/history", name="mysql", since="30m", until="15m").json()["items"]
        ]

    with Daemon("--demo", env={"TMPDIR": str(tmp_path)}) as daemon:
        assert cause(daemon) and list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())
    with Daemon("--demo", "--state-dir", tmp_path) as daemon:
        recorded = cause(daemon)
    with Daemon("--demo", "--state-dir", tmp_path) as daemon:
        assert cause(daemon) == recorded != []
