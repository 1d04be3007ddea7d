"""The two libraries of `juju_sync`. Each syncs, says so, and then answers requests on standard input."""

import gc
import json
import sys
from collections.abc import Callable


def answer(count_units: Callable[[], int]) -> None:
    print("true", flush=True)
    for line in sys.stdin:
        print({"collect": gc.collect, "count": count_units}[line.strip()](), flush=True)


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
        await asyncio.to_thread(answer, lambda: len(model.units))

    # It abandons a ping task for each helper connection, and asyncio would report every one.
    logging.getLogger("asyncio").disabled = True
    asyncio.run(main())


def embedded(controller: dict) -> None:
    import trio

    import cachewatch
    from cachewatch import juju

    async def main() -> None:
        login = {key: controller[key] for key in ("endpoints", "ca_cert", "user", "password")}
        model = list(controller["models"].values())[-1]
        async with cachewatch.open_cache(juju.Source("fleet", **login)) as cache:
            await cache.ready()
            while (unit := cache.get(juju.Unit, "postgresql/0", scope=model)) and not unit.leader:
                await trio.sleep(0.5)
            await trio.to_thread.run_sync(answer, lambda: len(trio.from_thread.run_sync(cache.list, juju.Unit)))

    trio.run(main)


if __name__ == "__main__":
    {"libjuju": libjuju, "embedded": embedded}[sys.argv[1]](json.loads(sys.stdin.readline()))
