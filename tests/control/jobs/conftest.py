from tests.support.control.jobs import world  # noqa: F401
from tests.support.stores import make_store, store, store_settings  # noqa: F401
