from tests.support.stores import make_store, store, store_settings  # noqa: F401
