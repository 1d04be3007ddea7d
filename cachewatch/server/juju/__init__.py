"""A Juju source of a cache, served as a read-only controller."""

from ._api import (
    JujuAPI as JujuAPI,
    open_juju_api as open_juju_api,
    serve_juju_api as serve_juju_api,
    write_client_files as write_client_files,
)
