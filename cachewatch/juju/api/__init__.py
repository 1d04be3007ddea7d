"""The client of Juju's API: access, sockets, calls and deltas."""

from ._access import (
    ControllerAccess as ControllerAccess,
    KnownController as KnownController,
    data_directory as data_directory,
    read_controller as read_controller,
)
from ._deltas import DeltaTranslator as DeltaTranslator, decode_constraints as decode_constraints, digest as digest
from ._dialer import IN_MEMORY as IN_MEMORY, WAY_OUT as WAY_OUT
from ._rpc import (
    Client as Client,
    Connection as Connection,
    Login as Login,
    RenewedLogin as RenewedLogin,
    RpcError as RpcError,
    decode_response as decode_response,
)
from ._socket import (
    MAX_MESSAGE_SIZE as MAX_MESSAGE_SIZE,
    PIECE_SIZE as PIECE_SIZE,
    REPLY_HEAD as REPLY_HEAD,
    ArraySplitter as ArraySplitter,
    Item as Item,
)
from ._wire import ABSENT as ABSENT, KINDS as KINDS, Name as Name, Time as Time, Wire as Wire
