"""Which proxy the environment asks for."""

import ipaddress
import os
from urllib.parse import urlsplit


def proxy_from_environment(url: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` give for a URL. Loopback never has one."""

    def setting(name: str) -> str:
        return os.environ.get(name.upper()) or os.environ.get(name) or ""

    parts = urlsplit(url)
    host, proxy = parts.hostname or "", setting(f"{parts.scheme}_proxy")
    address = host_and_port(url).lower() + ("" if parts.port else ":443" if parts.scheme == "https" else ":80")
    for entry in f"localhost 127.0.0.0/8 ::1 {setting('no_proxy')}".lower().replace(",", " ").split():
        try:
            exempt = ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            name = entry.removeprefix("*")  # with a leading dot, it stands for the subdomains alone
            suffix = name if name.startswith(".") else f".{name}"
            exempt = entry == "*" or any(each == name or each.endswith(suffix) for each in (host, address))
        if exempt:
            return None
    return (proxy if "://" in proxy else f"http://{proxy}") if proxy else None


def host_and_port(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]
