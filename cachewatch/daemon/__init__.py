"""The daemon: its config, the wiring of what that asks for, and its life as a process."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._sources import SOURCE_TYPES, SourceFlags, sources_from_flags

if TYPE_CHECKING:
    from ._config import load_config
    from ._daemon import run_daemon
    from ._logging import set_up_logging
    from ._memory import MemoryKeeper, manual_collection
    from ._state_dir import TOKEN_FILE_NAME, default_state_dir
else:  # a command that asks a running daemon needs little of this
    __getattr__ = load_on_use(
        __name__,
        _config=["load_config"],
        _daemon=["run_daemon"],
        _logging=["set_up_logging"],
        _memory=["MemoryKeeper", "manual_collection"],
        _state_dir=["TOKEN_FILE_NAME", "default_state_dir"],
    )

__all__ = [
    "SOURCE_TYPES",
    "TOKEN_FILE_NAME",
    "MemoryKeeper",
    "SourceFlags",
    "default_state_dir",
    "load_config",
    "manual_collection",
    "run_daemon",
    "set_up_logging",
    "sources_from_flags",
]
