"""Entities as a Juju 3.6 controller sends them, whichever release or mode they came from. No I/O.

Where Juju always sends a key and the source did not tell, it has Go's zero value, as clients index without checking.
"""

from ._deltas import DELTA_KINDS as DELTA_KINDS, delta_entity as delta_entity
from ._models import (
    cloud_tag as cloud_tag,
    model_config as model_config,
    model_info as model_info,
    model_listing as model_listing,
    model_summary as model_summary,
    prepare_status as prepare_status,
)
