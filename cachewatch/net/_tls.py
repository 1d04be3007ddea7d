"""The one way to set up TLS as a client."""

import ssl


def client_context(ca_cert: str | None = None) -> ssl.SSLContext:
    """Return a context that trusts only the PEM text `ca_cert`, or the system's roots without it.

    Raises `ValueError` if `ca_cert` holds no certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if ca_cert is None:
        context.load_default_certs()
        return context
    # Python 3.13's default context adds VERIFY_X509_STRICT, which refuses the CAs that Juju and older clusters
    # generate (no key identifiers). Chain, dates and host name are checked all the same.
    context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT
    try:
        # Editors add a byte order mark, and bundles carry comments in any language.
        context.load_verify_locations(cadata=ca_cert.encode("ascii", "ignore").decode())
    except (ssl.SSLError, ValueError) as error:
        raise ValueError("expected a certificate in PEM form (-----BEGIN CERTIFICATE-----)") from error
    return context
