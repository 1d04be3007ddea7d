"""The commands. `_NAME.py` holds the flags and the work of `cachewatch NAME`, as a Click command called NAME.

To fail, raise `CommandError` or a `CachewatchError`.
"""

import importlib

import click

#: With the first line of each one's help, so that `cachewatch --help` loads none of them.
COMMANDS = {
    "serve": "Run the daemon: watch the sources and serve them over HTTP.",
    "check": "Check a config file and the files that it names.",
    "status": "Show the feeds and models, worst first, or one model in full.",
    "get": "List the entities of a kind, or show one.",
    "watch": "Print what exists, then a line per change, until Ctrl-C.",
    "history": "List the changes that a daemon's history has kept.",
    "diff": "Show the net difference between a past moment and now, or another.",
    "wait": "Wait until something holds, on live data only.",
    "record": "Write the state and its changes to a file that --file replays.",
    "juju-data": "Write Juju client files that point at a daemon.",
    "kubeconfig": "Print a kubeconfig that reads a cluster from a daemon.",
    "jobs": "Submit, follow, cancel and retry the jobs of a running daemon.",
    "pools": "Show and change the pools that govern a running daemon's jobs.",
    "reconcilers": "Show a running daemon's reconcilers, and their failing keys.",
}


def load_command(name: str) -> click.Command:
    name = name.replace("-", "_")
    command: click.Command = getattr(importlib.import_module(f"._{name}", __name__), name)
    return command
