"""The two libraries of `juju_sync`. Each syncs, prints what it holds, and collects garbage when asked."""

import gc
import json
import sys


def report(units: int) -> None:
    print(json.dumps({"units": units}), flush=True)


def collect_on_request() -> None:
    for _ in sys.stdin:
        print(gc.collect(), flush=True)


def libjuju(controller: dict) -> None:
    import asyncio
    import logging

    from juju.model import Model

    async def main() -> None:
        # Its default limit of 64 MiB would refuse the snapshot.
        model = Model(max_frame_size=2**30)
        await model.connect(
            endpoint=controller["endpoints"][0],
            uuid=list(controller["models"].values())[-1],
            username=controller["user"],
            password=controller["password"],
            cacert=controller["ca_cert"],
        )
        # `model.units` would build an object per unit, which is not part of syncing.
        report(len(model.state.state.get("unit", ())))
        await asyncio.to_thread(collect_on_request)

    # It abandons a ping task for each helper connection, and asyncio would report every one.
    logging.getLogger("asyncio").disabled = True
    asyncio.run(main())


def embedded(controller: dict) -> None:
    import trio

    import cachewatch
    from cachewatch import juju

    async def main() -> None:
        login = {key: controller[key] for key in ("endpoints", "ca_cert", "user", "password")}
        async with cachewatch.open_cache(juju.Source("fleet", status_interval="off", **login)) as cache:
            await cache.ready()
            report(cache.count(juju.Unit))
            await trio.to_thread.run_sync(collect_on_request)

    trio.run(main)


if __name__ == "__main__":
    {"libjuju": libjuju, "embedded": embedded}[sys.argv[1]](json.loads(sys.stdin.readline()))
