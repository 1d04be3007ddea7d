from tests.support.control.jobs import world  # noqa: F401
