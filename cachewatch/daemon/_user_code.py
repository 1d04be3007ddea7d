"""The functions that a config file names, as `"package.module:function"`."""

import pkgutil
import sys
from typing import Any

from cachewatch.base import describe_error

from ._setting import Setting


def load_function(setting: Setting) -> Any:
    if ":" not in setting.text():
        setting.expected('"package.module:function"')
    if (directory := str(setting.directory)) not in sys.path:
        sys.path.insert(0, directory)  # as for every path in the file
    try:
        return pkgutil.resolve_name(setting.text())
    except Exception as error:  # importing runs the user's code
        setting.fail(f"cannot load {setting.text()}: {describe_error(error)}")
