"""600 jobs with 42 kB of nested input each, run to the end by a process that is capped at 512 MiB."""

import json
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import MB, Child, figure, ratio

_CAP = 2**29
_INPUT = [{"id": number, "tags": [[], {}]} for number in range(1600)]


def finished_jobs(quick: bool) -> None:
    count = 300 if quick else 600
    with (
        tempfile.TemporaryDirectory() as directory,
        Child([sys.executable, "-m", __name__, Path(directory, "store.db"), count]) as child,
    ):
        child.read_json()
        idle = child.usage()
        child.send_line()
        on_disk = child.read_json()
        growth = child.usage().since(idle)
    ratio(f"{count} finished jobs: memory, against their file", growth.rss / MB, on_disk / MB, "MB", at_most=3)
    figure("  at its peak", growth.peak / MB, "MB")


async def _run_jobs(path: Path, count: int) -> None:
    from cachewatch.control import Control, open_control

    control = Control()
    control.handler("count")(lambda job, context: str(len(job.input)))
    async with open_control(control, store=path) as cache:
        await cache.ready()
        print("null", flush=True)
        sys.stdin.readline()
        for job in [
            (await control.jobs.submit("count", f"s{number}", [number, *_INPUT])).id for number in range(count)
        ]:
            await control.jobs.wait(job)
        history = await control.jobs.__for_json__().history(state="success")  # as /v1/jobs/history lists them
        assert len(history) == count
        assert history[-1].input[1:] == _INPUT
        print(json.dumps(path.stat().st_size), flush=True)
        sys.stdin.readline()


if __name__ == "__main__":
    import trio

    resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
    trio.run(_run_jobs, Path(sys.argv[1]), int(sys.argv[2]))
