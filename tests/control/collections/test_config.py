import pytest

from cachewatch import ConfigError
from cachewatch.daemon._config import load_config
from tests.support.control.record_server import record_server
from tests.support.daemon import Daemon

FILES = '[record_sources.files]\ntype = "directory"\npath = "records"\n'
SITES = '[collections.sites]\nsource = "files"\nkind = "site"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILES + SITES.replace('"files"', '"file"'), r'collections.sites.source: .* did you mean "files"'),
        (SITES, r"collections.sites.source: .* there are: none"),
        (FILES + SITES + 'index = "../self"', r"collections.sites.index: expected a path"),
        (FILES + SITES + 'prune = "yes"', r"collections.sites.prune: expected true or false"),
        (FILES + SITES + "ephemral = true", r'did you mean "ephemeral"'),
        (FILES + SITES.replace('"site"', '"job"'), r"collections.sites.kind: expected a record kind of your own"),
        (FILES + SITES + 'target = "prod"', r'collections.sites.target: "prod" is not a Kubernetes source'),
        (FILES + SITES + 'namespace = "a"', r"collections.sites.namespace: .* a Kubernetes source as `target`"),
        ('[leader_election]\nname = "a"\nsource = "prod"', r'leader_election.source: "prod" is not a Kubernetes'),
        ('[leader_election]\nsource = "prod"', r"leader_election.*a Lease needs a lower-case name of its own"),
        (FILES + 'kinds = ["lease"]', r"record_sources.files.kinds: expected a record kind of your own"),
        (FILES + 'url = "x"', r"record_sources.files.url: unknown key"),
        (FILES.replace("directory", "ftp"), r'record_sources.files.type: expected "directory" or "http"'),
        ('[record_sources.web]\nurl = "x"', r'record_sources.web: the key "type" is missing'),
        ('[record_sources.web]\ntype = "http"\nurl = "records"', r"record_sources.web.url: expected a URL"),
        ('[[collections]]\nsource = "files"', r"headed \[collections.NAME\]"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    (file := tmp_path / "cachewatch.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(file)


def test_a_config_file_alone_follows_a_web_server_through_an_outage(tmp_path):
    def reason():
        found = daemon.entities("collection")["items"]
        return found and found[0]["value"]["status"].get("conditions", [{}])[0].get("reason")

    def sites():
        return {each["name"]: each["value"]["spec"]["record"] for each in daemon.entities("site")["items"]}

    with record_server() as server:
        server.files = {"/self.json": b'{"entries": [{"key": "shop", "kind": "site"}]}', "/shop.json": b'{"n": 1}'}
        source = (
            f'[record_sources.files]\ntype = "http"\nurl = "{server.url}"\nsuffix = ".json"\npoll_interval = 0.05\n'
        )
        (tmp_path / "cachewatch.toml").write_text(source + SITES + "prune = true")
        with Daemon(tmp_path / "cachewatch.toml", "--state-dir", tmp_path / "state") as daemon:
            daemon.wait_ready()
            daemon.wait_until(lambda: reason() == "Indexed" and ("/self.json", 304, None) in server.requests)
            server.files["/self.json"] = 503
            daemon.wait_until(lambda: reason() == "RecordReadRetrying")
            assert sites() == {"shop": {"n": 1}}
            server.files["/self.json"] = b'{"entries": []}'
            daemon.wait_until(lambda: reason() == "IndexEmpty" and sites() == {})
