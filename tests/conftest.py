import gc
import os
import random
import sys

import pytest
from hypothesis import is_hypothesis_test

from tests.support.kubernetes.fixtures import crash_lab, kube_lab, kube_namespace, second_kube_lab  # noqa: F401
from tests.support.starters import starts_something

# Tests start hundreds of Python processes, and without bytecode each compiles all of cachewatch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A worker holds every test and all that they import. At the default thresholds it walks them again and again.
gc.set_threshold(50_000, 20, 100)

# Fixtures that take seconds to start. All tests of one go to the same worker, so that it starts once.
# A test that needs two goes with the first.
SERVERS = ("second_kube_lab", "kube_lab", "browser")


def pytest_xdist_auto_num_workers(config):
    """More than the cores, since tests wait too, and slow ones most. Beyond eight, the longest group decides."""
    return min(os.cpu_count() * (3 if config.option.markexpr == "not slow" else 4) // 2, 8)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Each worker takes the files in an order of its own, so that it finds most of them compiled by another."""
    report = yield
    if isinstance(collector, pytest.Directory) and (worker := getattr(collector.config, "workerinput", None)):
        random.Random(worker["workerid"]).shuffle(report.result)
    return report


def groups_of(item):
    return {mark.args[0] for mark in item.iter_markers("xdist_group")}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if server := next((each for each in SERVERS if each in item.fixturenames), None):
            item.add_marker(pytest.mark.xdist_group(server))
        if "kube_lab" in groups_of(item) and item.nodeid.startswith("tests/control/"):
            # They get a server of their own, or the other workers would end minutes before this one.
            item.add_marker(pytest.mark.xdist_group("control"))
        if groups_of(item) or is_hypothesis_test(item.function) or starts_something(item):
            item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):
        # With the short tests last, the workers end together.
        items.sort(key=lambda item: (not item.get_closest_marker("slow"), item.path))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A group's servers end with it, since even an idle one takes a twentieth of a core."""
    if nextitem and hasattr(item.config, "workerinput") and groups_of(item) not in (set(), groups_of(nextitem)):
        item.session._setupstate.teardown_exact(None)


def pytest_sessionfinish():
    gc.freeze()  # or pytest and the interpreter walk them several times more on their way out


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
