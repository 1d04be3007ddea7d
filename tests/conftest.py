import os
import sys

import pytest

from tests.support.kubernetes.fixtures import crash_lab, kube_lab, kube_namespace, second_kube_lab  # noqa: F401
from tests.support.processes import starts_a_process

# Tests start hundreds of Python processes, and without bytecode each compiles all of cachewatch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Fixtures that take seconds to start. All tests of one go to the same worker, so that it starts once.
SERVERS = ("second_kube_lab", "kube_lab", "browser")


def pytest_xdist_auto_num_workers():
    """Two to a core, since many tests wait for another process or a lease. Beyond eight, the longest group decides."""
    return min(2 * os.cpu_count(), 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for server in SERVERS:
            if server in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group(server))
        if item.get_closest_marker("xdist_group") or starts_a_process(item):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """Tests log lone surrogates, and a worker that tries to send one ends the whole run."""

    def escaped(data):
        if isinstance(data, dict):
            return {key: escaped(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return type(data)(map(escaped, data))
        return data.encode(errors="backslashreplace").decode() if isinstance(data, str) else data

    return escaped((yield))


@pytest.fixture(scope="session", autouse=True)
def own_state_home(tmp_path_factory):
    """A daemon with jobs and no state directory keeps files in the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield
