"""Run the fake Juju controller as a process of its own."""

import argparse
import contextlib
import gc
import json
import signal
import sys
from pathlib import Path

import trio

from cachewatch.juju.protocol import ID_FIELDS
from cachewatch.tasks import open_background

from ._controller import FakeJuju
from ._fleet import generate_fleet, keep_changing, run_demo


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m cachewatch.testing",
        description="Run a fake Juju controller on loopback. Once it listens, one JSON line says how to connect.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--juju-version", default="3.6", metavar="VERSION", help="the release to imitate (default: 3.6)")
    add("--models", type=int, default=1, metavar="N", help="models besides `controller` (default: 1)")
    add("--units", type=int, default=100, metavar="N", help="units in all models together (default: 100)")
    add("--units-per-application", type=int, default=20, metavar="N", help="(default: 20)")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same fleet (default: 0)")
    add("--change-rate", type=float, default=0, metavar="N", help="unit changes a second (default: 0)")
    add("--demo", action="store_true", help="the demo's fleet in place of a generated one")
    add("--port", type=int, default=0, metavar="N", help="(default: any free port)")
    add("--state-dir", type=Path, metavar="DIR", help="keeps the CA; gets client files and a stand-in `juju`")
    return parser


async def _serve(juju: FakeJuju, arguments: argparse.Namespace) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with juju, run_demo(juju) if arguments.demo else contextlib.nullcontext(), open_background() as nursery:
            if arguments.state_dir:
                juju.write_client_files(arguments.state_dir)
                juju.write_command(arguments.state_dir)
            if arguments.change_rate:
                nursery.start_soon(keep_changing, juju, arguments.change_rate, arguments.seed)
            details = {
                "endpoints": juju.endpoints,
                "ca_cert": juju.ca_cert,
                "user": "admin",
                "password": juju.password,
                "models": {model.name: model.uuid for model in juju.models},
                "entities": sum(len(model.names(kind)) for model in juju.models for kind in ID_FIELDS),
            }
            print(json.dumps(details), flush=True)
            await anext(signals)


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if not 0 <= arguments.port < 65536:
        parser.error("--port must be from 0 to 65535")
    if not 0 <= arguments.change_rate < float("inf"):
        parser.error("--change-rate must be 0 or more")
    # Rendering a large model's status makes millions of containers and no cycles.
    gc.set_threshold(1_000_000)
    try:
        juju = FakeJuju(arguments.juju_version, seed=arguments.seed, port=arguments.port, state_dir=arguments.state_dir)
        if not arguments.demo:
            generate_fleet(
                juju,
                models=arguments.models,
                units=arguments.units,
                units_per_application=arguments.units_per_application,
                seed=arguments.seed,
            )
        trio.run(_serve, juju, arguments)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
