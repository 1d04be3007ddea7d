import stat

from cachewatch.daemon._config import Config
from cachewatch.daemon._extensions import Extension
from cachewatch.daemon._state_dir import make_state_dir, with_write_token
from cachewatch.server._settings import Settings


class Writing(Extension):
    has_writing_routes = True


def config_with(state_dir, *extensions, **server):
    return Config(settings={}, server=Settings(**server), sources=(), extensions=extensions, state_dir=state_dir)


def test_writing_routes_get_a_private_token_that_lasts_and_leaves_reading_open(tmp_path):
    config = config_with(tmp_path / "state", Writing())
    make_state_dir(config)
    server = with_write_token(config)
    token = server.write_token_file.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (config.state_dir, server.write_token_file)] == [0o700, 0o600]
    assert len(token) > 32
    assert with_write_token(config).write_token_file.read_text() == token
    assert server.token_file is None


def test_no_token_is_made_where_none_is_needed(tmp_path):
    for config in (config_with(tmp_path, Extension()), config_with(tmp_path, Writing(), token_file="tokens")):
        assert with_write_token(config) == config.server
    assert not list(tmp_path.iterdir())
