import stat

from cachewatch.daemon._config import load_config
from cachewatch.daemon._daemon import with_write_token
from cachewatch.daemon._state_dir import make_state_dir

READING = '[sources.a]\ntype = "file"\npath = "-"\n'
WRITING = "[jobs]\n"


def config_with(directory, text):
    (directory / "tokens").write_text("reader")
    (directory / "cachewatch.toml").write_text('state_dir = "state"\n' + text)
    make_state_dir(directory / "state")
    return load_config(directory / "cachewatch.toml")


def test_writing_routes_get_a_private_token_that_lasts_and_leaves_reading_open(tmp_path):
    config = config_with(tmp_path, WRITING)
    server = with_write_token(config)
    token = server.write_token_file.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "state", server.write_token_file)] == [
        0o700,
        0o600,
    ]
    assert len(token) > 32
    assert with_write_token(config).write_token_file.read_text() == token
    assert server.token_file is None


def test_no_token_is_made_where_none_is_needed(tmp_path):
    for config in (config_with(tmp_path, READING), config_with(tmp_path, 'token_file = "tokens"\n' + WRITING)):
        assert with_write_token(config) == config.server
    assert not list((tmp_path / "state").iterdir())
