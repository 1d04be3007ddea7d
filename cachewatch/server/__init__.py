"""The daemon's HTTP server, for programs that embed a cache."""

from ._server import Server, open_server

__all__ = ["Server", "open_server"]
