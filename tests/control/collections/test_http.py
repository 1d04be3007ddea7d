import contextlib
import gzip
import socket
import ssl

import pytest
import trustme

from cachewatch import ConfigError
from cachewatch.control import HTTPRecords, ReadFailed
from tests.support.control.record_server import record_server


@pytest.fixture
def server():
    with record_server() as started:
        yield started


async def read(url, path="shop", known=None, **options):
    async with contextlib.aclosing(HTTPRecords(url, **{"timeout": 120, **options})) as source:
        try:
            return await source.read(path, known)
        except ReadFailed as error:
            return f"{error.reason}: {error}"


async def test_an_unchanged_document_is_not_sent_again(server):
    server.files["/base/eu/a:b~c.yaml"] = b"n: 1"
    url, path = f"{server.url}/base/", "eu/a:b~c"
    first = await read(url, path, suffix=".yaml")
    assert await read(url, path, first, suffix=".yaml") is first
    server.files["/base/eu/a:b~c.yaml"] = b'{"n": 2}'
    second = await read(url, path, first, suffix=".yaml")
    assert (first.data, second.data) == ({"n": 1}, {"n": 2}) and first.version != second.version
    assert [status for _, status, _ in server.requests] == [200, 304, 200]


async def test_without_an_etag_the_version_is_empty(server):
    server.files["/shop"], server.etags, server.headers = b'{"n": 1e3}', False, {"Content-Type": "application/json"}
    document = await read(server.url)
    assert (document.data, document.version) == ({"n": 1000}, "")


@pytest.mark.parametrize(
    ("status", "reason"),
    [(404, None), (410, None), (401, "denied"), (403, "denied"), (400, "other"), (304, "other"), (204, "other")]
    + [(status, "transient") for status in (408, 429, 500, 503)],
)
async def test_each_status_has_its_meaning(server, status, reason):
    server.files["/shop"] = status
    found = await read(server.url)
    assert (found and found.partition(":")[0]) == reason


async def test_a_redirect_is_not_followed(server):
    server.files, server.headers = {"/base/shop": 302, "/other": b"n: 1"}, {"Location": "/other"}
    assert "redirects are not followed" in await read(f"{server.url}/base")
    assert len(server.requests) == 1


@pytest.mark.parametrize("path", ["../other", "%2e%2e/other", "/other", "a?b", "a#b", "a@b", ".", "a//b"])
async def test_a_path_cannot_leave_the_base_url(server, path):
    assert (await read(f"{server.url}/base", path)).startswith("invalid: expected a path")
    assert server.requests == []


async def test_the_size_limit_counts_after_decompression(server):
    server.files["/shop"], server.headers = gzip.compress(b" " * 2**22), {"Content-Encoding": "gzip"}
    assert await read(server.url) == "invalid: shop: it is larger than 512 KiB"


@pytest.mark.parametrize("listens", [False, True])
async def test_a_refused_or_silent_connection_is_transient(listens):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        assert (await read(f"http://127.0.0.1:{ours.getsockname()[1]}", timeout="50ms")).startswith("transient: ")


async def test_a_replaced_token_is_used_at_once(server, tmp_path):
    (file := tmp_path / "token").write_text("one\n")
    async with contextlib.aclosing(HTTPRecords(server.url, token_file=file, timeout=120)) as source:
        await source.read("shop")
        file.write_text("two\n")
        await source.read("shop")
    assert [token for *_, token in server.requests] == ["Bearer one", "Bearer two"]


async def test_the_identity_holds_no_password(server):
    assert await HTTPRecords(server.url.replace("//", "//me:secret@") + "/base/").identity() == f"{server.url}/base"


async def test_the_servers_certificate_is_checked(tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with record_server(tls) as server:
        server.files["/shop"] = b"n: 1"
        assert (await read(server.url)).startswith("denied: ")
        assert (await read(server.url, ca_cert_file=tmp_path / "ca.pem")).data == {"n": 1}


@pytest.mark.parametrize(
    ("setting", "value"),
    [("url", "file:///records"), ("url", "http://127.0.0.1/?a="), ("suffix", "/../x"), ("poll_interval", 0)]
    + [(name, "no-such-file") for name in ("token_file", "ca_cert_file")],
)
def test_a_bad_setting_is_named(server, setting, value):
    with pytest.raises(ConfigError) as raised:
        HTTPRecords(**{"url": server.url, setting: value})
    assert raised.value.setting == setting
