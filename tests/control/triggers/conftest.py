from tests.support.jobs import world  # noqa: F401
