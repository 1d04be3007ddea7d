"""The `cachewatch` command. Its interface is the command line; nothing here is for importing."""

from ._main import main

__all__ = ["main"]
