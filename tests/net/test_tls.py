import contextlib
import errno
import ssl
from datetime import datetime

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from cachewatch.net import client_context, describe_failure, is_untrusted
from cachewatch.net._socket import network_error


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


def test_a_ca_without_key_identifiers_is_trusted_though_strict_checks_refuse_it():
    key = ec.generate_private_key(ec.SECP256R1())

    def certificate(subject, extension):
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={text}") for text in ("ca", subject))
        valid = datetime(2020, 1, 1), datetime(2120, 1, 1)
        builder = x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number(), *valid)
        return builder.add_extension(extension, False).sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)

    ca = certificate("ca", x509.BasicConstraints(True, None)).decode()
    server = certificate("server", x509.SubjectAlternativeName([x509.DNSName("server")]))
    leaf = trustme.LeafCert(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), server, [])
    assert handshake(client_context(ca), leaf, "server").getpeercert()
    strict = client_context(ca)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(strict, leaf, "server")


def test_a_refusal_of_our_certificate_is_told_from_other_failures():
    def failure(cls, reason):
        error = cls()
        error.reason = reason
        found = network_error(ExceptionGroup("", [error]), "certificates.example")
        return found.untrusted, found.rejected

    assert failure(ssl.SSLError, "TLSV13_ALERT_CERTIFICATE_REQUIRED") == (False, True)
    assert failure(ssl.SSLCertVerificationError, "CERTIFICATE_VERIFY_FAILED") == (True, False)
    assert failure(ssl.SSLError, "WRONG_VERSION_NUMBER") == (False, False)
