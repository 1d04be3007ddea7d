"""`python -m docs.tools.reference` lists what has no description."""

import sys

from . import pages

sys.exit("\n".join(name for page in pages() for name in page.undescribed) or None)
