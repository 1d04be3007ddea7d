"""TLS set-up and network errors, shared by every source. Not part of the public API."""

from cachewatch.net._errors import causes, describe_failure, is_untrusted
from cachewatch.net._tls import client_context

__all__ = ["causes", "client_context", "describe_failure", "is_untrusted"]
