import contextlib
import errno
import ssl

import pytest
import trustme

from cachewatch.net import client_context, describe_failure, is_untrusted


def handshake(client_side, certificate, name):
    server_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(server_side)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_side.wrap_bio(down, up, server_hostname=name)
    server = server_side.wrap_bio(up, down, server_side=True)
    for end in (client, server):
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    return client


def test_only_the_given_ca_and_name_are_trusted():
    ca = trustme.CA()
    context = client_context("\ufeff# Autorité\r\n" + ca.cert_pem.bytes().decode().replace("\n", "\r\n"))
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert handshake(context, ca.issue_cert("server"), "server").getpeercert()
    for certificate in (trustme.CA().issue_cert("server"), ca.issue_cert("other")):
        with pytest.raises(ssl.SSLError) as failure:
            handshake(context, certificate, "server")
        wrapped = ExceptionGroup("", [RuntimeError()])
        wrapped.exceptions[0].__cause__ = failure.value
        assert is_untrusted(wrapped)
        assert describe_failure(wrapped).startswith("TLS certificate verification failed: ")


@pytest.mark.parametrize("text", ["", "not a certificate"])
def test_text_without_a_certificate_is_refused(text):
    with pytest.raises(ValueError, match="PEM"):
        client_context(text)


def test_the_cause_is_found_behind_errors_that_say_nothing():
    error = OSError("all attempts failed")
    error.__cause__ = ConnectionRefusedError(errno.ECONNREFUSED, "whatever")
    assert describe_failure(error) == "connection refused"
    assert not is_untrusted(error)
    assert describe_failure(TimeoutError()) == "TimeoutError"
