"""The client of Juju's API: access, sockets, calls and deltas."""

from ._access import ControllerAccess, KnownController, data_directory, read_controller
from ._deltas import DeltaTranslator, digest
from ._rpc import Client, Connection, Login, RpcError, decode_response
from ._socket import MAX_MESSAGE_SIZE, PIECE_SIZE, REPLY_HEAD, ArraySplitter, Item
from ._wire import ABSENT, Name, Time, Wire

__all__ = [
    "ABSENT",
    "MAX_MESSAGE_SIZE",
    "PIECE_SIZE",
    "REPLY_HEAD",
    "ArraySplitter",
    "Client",
    "Connection",
    "ControllerAccess",
    "DeltaTranslator",
    "Item",
    "KnownController",
    "Login",
    "Name",
    "RpcError",
    "Time",
    "Wire",
    "data_directory",
    "decode_response",
    "digest",
    "read_controller",
]
