"""Tells from a test's code whether it starts a process, which takes most of a second."""

import inspect


def starts_a_process(test):
    """Whether the test or one of its fixtures uses `subprocess`, itself or through other code of the tests."""
    fixtures = test._fixtureinfo.name2fixturedefs.values()
    pending, seen = [test.function, *(definitions[-1].func for definitions in fixtures)], set()
    while pending:
        thing = pending.pop()
        if getattr(thing, "__name__", None) == "subprocess":
            return True
        if id(thing) not in seen:
            seen.add(id(thing))
            pending += _used_by(thing)
    return False


def _used_by(thing):
    if not (inspect.isfunction(thing) or inspect.isclass(thing)) or not thing.__module__.startswith("tests."):
        return []
    if inspect.isclass(thing):
        return [*vars(thing).values(), *thing.__bases__]
    function = inspect.unwrap(thing)
    return [function.__globals__.get(name) for name in _names(function.__code__)]


def _names(code):
    return [*code.co_names, *(name for each in code.co_consts if inspect.iscode(each) for name in _names(each))]
