"""Tells from a test's code whether it starts a process or a server, and so runs on real time."""

import functools
import inspect

# The last writes a stand-in for the `juju` command, for a source to run.
_PROCESSES = {"subprocess", "run_process", "write_command"}
_SERVERS = {
    "FakeJuju",
    "open_server",
    "bind",
    "open_juju_api",
    "serve_tcp",
    "open_tcp_listeners",
    "ThreadingHTTPServer",
}
_STARTERS = _PROCESSES | _SERVERS


def starts_something(test):
    """Whether the test or one of its fixtures names a way to start one, itself or through other code of the tests."""
    fixtures = test._fixtureinfo.name2fixturedefs.values()
    return any(map(_reaches_a_starter, [test.function, *(definitions[-1].func for definitions in fixtures)]))


@functools.cache
def _reaches_a_starter(function):
    pending, seen = [function], set()
    while pending:
        thing = pending.pop()
        if not _is_test_code(thing) or thing in seen:
            continue
        seen.add(thing)
        if inspect.isclass(thing):
            pending += [*vars(thing).values(), *thing.__bases__]
            continue
        thing = inspect.unwrap(thing)
        if not _STARTERS.isdisjoint(names := _names(thing.__code__)):
            return True
        pending += map(thing.__globals__.get, names)
    return False


def _is_test_code(thing):
    return (inspect.isfunction(thing) or inspect.isclass(thing)) and thing.__module__.startswith("tests.")


def _names(code):
    return [*code.co_names, *(name for each in code.co_consts if inspect.iscode(each) for name in _names(each))]
