"""The fixtures that pytest finds once cachewatch is installed. Every suite loads this, so each imports on use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from cachewatch.testing import FakeJuju, FakeKubernetes, Harness


@pytest.fixture
def cachewatch_kubernetes() -> Iterator[FakeKubernetes]:
    """An empty `cachewatch.testing.FakeKubernetes`."""
    from cachewatch.testing import FakeKubernetes

    with FakeKubernetes() as fake:
        yield fake


@pytest.fixture
def cachewatch_harness() -> Iterator[Callable[..., Harness]]:
    """Takes the arguments of `cachewatch.testing.Harness`, and gives one that is open until the test ends."""
    from cachewatch.testing import Harness

    with contextlib.ExitStack() as stack:

        def open_harness(*arguments: Any, **options: Any) -> Harness:
            return stack.enter_context(Harness(*arguments, **options))

        yield open_harness


@pytest.fixture
def cachewatch_juju(request: pytest.FixtureRequest) -> Iterator[FakeJuju]:
    """A `cachewatch.testing.FakeJuju` named "fake", for a plain test.

    It listens in a thread, `JUJU_DATA` points at it, and its async methods block. In a test that also has
    `cachewatch_harness` it is not open: pass it to the harness as a source.
    """
    from cachewatch.testing import FakeJuju, in_a_thread

    if "cachewatch_harness" in request.fixturenames:
        yield FakeJuju()
        return
    with in_a_thread(FakeJuju()) as fake, pytest.MonkeyPatch.context() as patch:
        directory = request.getfixturevalue("tmp_path_factory").mktemp("juju-data")
        patch.setenv("JUJU_DATA", str(fake.write_client_files(directory)))
        yield fake
