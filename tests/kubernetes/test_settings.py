"""Kubeconfig files, the source's arguments and the stored format. Nothing here contacts a server."""

import os

import msgpack
import pytest

from cachewatch import ConfigError, kubernetes
from cachewatch.kubernetes import restore_kind
from cachewatch.kubernetes.api._kubeconfig import load_access

CONFIG = """\
apiVersion: v1
clusters:
- cluster: {server: "https://127.0.0.1:1"}
  name: one
contexts:
- context: {cluster: one, user: me, namespace: shop}
  name: 007
current-context: 007
preferences: {}
users:
- name: me
  user:
    token: 0123
    exec: null
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config").write_text(CONFIG)
    return tmp_path / "config"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_kubeconfig_is_read_as_it_was_typed_however_it_was_saved(config, encoding):
    config.write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    access = load_access(config)
    assert (access.context, access.user.token, access.namespace) == ("007", "0123", "shop")
    assert "0123" not in repr(access.user)


def test_the_first_file_of_kubeconfig_wins_and_paths_are_relative_to_their_own(config, tmp_path, monkeypatch):
    (first := tmp_path / "other" / "config").parent.mkdir()
    first.write_text("clusters: null\nusers: [{name: me, user: {tokenFile: token}}]")
    (empty := tmp_path / "empty").touch()
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "absent", empty, first, "", config])))
    access = load_access()
    assert (access.user.token, access.user.token_file) == ("", str(first.with_name("token")))
    assert access.cluster.server == "https://127.0.0.1:1"


def test_a_running_source_stays_with_its_context(config):
    access = load_access(config)
    config.write_text(CONFIG.replace("current-context: 007", "current-context: other"))
    assert access.reread().context == "007"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("current-context: 007", "", "no current-context"),
        ("current-context: 007", "current-context: 0077", 'no context "0077" in .*; did you mean "007"'),
        ("token: 0123", "as-groups: [a]", 'need "as"'),
        ("https://127.0.0.1:1", "ftp://127.0.0.1", "server: expected a URL"),
        (':1"}', ':1", certificate-authority: absent}', "cannot read certificate-authority"),
        (':1"}', ':1", certificate-authority-data: DATA+OMITTED}', "certificate-authority"),
        (':1"}', ':1", proxy-url: "ftp://127.0.0.1"}', "the proxy: expected a URL"),
        ("    token: 0123", "\ttoken: s3cret", "line 13: .* at column 1: .*; indent with spaces"),
        ("token: 0123", "token: [s3cret]", r"Expected `str`, got `array` - at `\$.token`"),
        ("token: 0123", 'token: "s3cret\\nmore"', "one line"),
        ("token: 0123", "client-certificate-data: czNjcmV0", "a client certificate and its own key"),
        ("token: 0123", "auth-provider: {name: gcp}", "exec plugin"),
        ("users:", "users:\n- name: me", 'two users are named "me"'),
        (CONFIG, "- a list", "expected a mapping"),
    ],
)
def test_a_bad_kubeconfig_is_explained_without_its_secrets(config, old, new, message):
    config.write_text(CONFIG.replace(old, new))
    with pytest.raises(ConfigError, match=message) as raised:
        kubernetes.Source(resources=["pods"], kubeconfig=config)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resources": "pods"}, "resources is not valid: expected a list"),
        ({"resources": []}, "resources is not valid: expected a list"),
        ({"resources": ["pods,services"]}, "one resource"),
        ({"resources": ["pods", {"name": "Pods", "namespaces": ["a"]}]}, "listed twice"),
        ({"resources": [{"name": "pods", "namespace": "a"}]}, 'did you mean "namespaces"'),
        ({"namespaces": "default"}, "a list of namespaces"),
        ({"namespaces": ["../x"]}, "a list of namespaces"),
        ({"label_selector": "a in b"}, "label_selector is not valid"),
        ({"field_selector": "Running"}, "field_selector is not valid"),
        ({"page_size": 0}, "page_size is not valid"),
        ({"transform": "trim"}, "a function"),
    ],
)
def test_a_bad_argument_is_named(config, options, message):
    with pytest.raises(ConfigError, match=message):
        kubernetes.Source(**{"resources": ["pods"], "kubeconfig": config, **options})


def test_identity_follows_the_data_and_not_the_credentials(config):
    def identity(**options):
        return kubernetes.Source(resources=["pods"], kubeconfig=config, **options).identity()

    plain = identity()
    others = [{"namespaces": ["a"]}, {"label_selector": "a"}, {"metadata_only": True}, {"transform": dict}]
    assert len({plain, *(identity(**options) for options in others)}) == 5
    config.write_text(CONFIG.replace("0123", "rotated"))
    assert identity(page_size=7) == plain
    config.write_text(CONFIG.replace(":1", ":2"))
    assert identity() != plain


def test_the_packed_form_stays_readable():
    json = b'{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a","namespace":"n","labels":{"x":"y"}}}'
    stored = ("a", "n", "", "", b'{"x":"y"}', json)
    kind = restore_kind("pods", {"api_version": "v1", "kind": "Pod", "aliases": ("po",), "added_later": 1})
    value = kind.unpack((*stored, "added later"))
    assert value == kind.decode(kind.encode(value))
    assert (value.labels, kind.to_json(value)) == ({"x": "y"}, json)
    assert msgpack.unpackb(msgpack.packb(kind.pack(value)), use_list=False) == stored
    assert restore_kind("pods", kind.details()).names == {"pods", "po"}
