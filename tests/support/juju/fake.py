"""Ways to run the fake Juju controller in tests, and to point a source at it."""

import contextlib
import itertools
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace


def ticking_clock():
    """For `FakeJuju(clock=...)`: one second a reading, so that a history played twice has the same timestamps."""
    start, ticks = datetime(2025, 6, 1, tzinfo=UTC), itertools.count()
    return lambda: start + timedelta(seconds=next(ticks))


def source_for(fake, name="prod", **options):
    """A source that logs in to a `FakeJuju` or a `fake_process()`, as admin unless told otherwise."""
    from cachewatch import juju

    login = {"endpoints": fake.endpoints, "ca_cert": fake.ca_cert, "user": "admin", "password": fake.password}
    return juju.Source(name, **login | options)


@contextlib.contextmanager
def fake_process(*arguments):
    """Run `python -m cachewatch.testing`; gives `process`, `endpoints`, `ca_cert`, `password` and `models`."""
    command = [sys.executable, "-m", "cachewatch.testing", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield SimpleNamespace(process=process, **json.loads(process.stdout.readline()))
        finally:
            process.kill()
