"""Which proxy the environment asks for, and a TCP connection through one."""

import base64
import ipaddress
import os
from urllib.parse import unquote, urlsplit

import trio

_MAX_ANSWER_SIZE = 16 * 1024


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


async def connect_tcp(host: str, port: int, proxy: str | None = None) -> trio.SocketStream:
    """Connect directly or through an http:// proxy, for a protocol in which the client speaks first."""
    if not proxy:
        return await trio.open_tcp_stream(host, port)
    try:
        url = urlsplit(proxy)
        proxy_port = url.port or 80
    except ValueError:
        raise ConnectionError("the proxy's address is malformed") from None
    if url.scheme != "http" or not url.hostname:
        raise ConnectionError("only an http:// proxy can be used here")
    target = join_address(host, port)
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if url.username is not None:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login).decode()}")
    stream = await trio.open_tcp_stream(url.hostname, proxy_port)
    try:
        await stream.send_all("\r\n".join([*lines, "", ""]).encode())
        answer = b""
        while b"\r\n\r\n" not in answer and (data := await stream.receive_some(_MAX_ANSWER_SIZE)):
            if len(answer := answer + data) > _MAX_ANSWER_SIZE:
                break
        status = answer.partition(b"\r\n")[0][:100].decode("ascii", "replace")
        if status.split()[1:2] != ["200"]:
            raise ConnectionError(f"the proxy answered {status!r}")
    except BaseException:
        await trio.aclose_forcefully(stream)
        raise
    return stream


def host_and_port(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
