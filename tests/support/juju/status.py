"""Compares what we print with what `juju status` printed."""

import re
from datetime import datetime

from tests.support.docs import read_page


def keys_not_kept():
    """The manual has the one list."""
    return set(
        re.findall(
            r"`([a-z-]+)`", re.search(r"These keys are left out:(.*?)\.\s", read_page("juju-views.md"), re.DOTALL)[1]
        )
    )


def differences(ours, theirs):
    """List `(path, ours, theirs)`, but for the documented keys and for Juju's choice among tied units."""
    left_out, found = keys_not_kept(), []

    def compare(one, other, path):
        if path == ("model", "model-status", "since") and one and theirs["model"]["version"].startswith("4."):
            return  # the time of asking
        if isinstance(one, dict) and isinstance(other, dict):
            if path[-1:] == ("application-status",) and _are_tied(one, other, theirs, path[1]):
                return
            for key in one.keys() | other.keys():
                if key in one or key not in left_out or path[-1:] in (("applications",), ("relations",)):
                    compare(one.get(key), other.get(key), (*path, key))
        elif (_instant(one) != _instant(other)) if path[-1] == "since" else (one, type(one)) != (other, type(other)):
            found.append((".".join(path), one, other))

    compare(ours, theirs, ())
    return sorted(found, key=lambda each: each[0])


def _instant(text):
    """A capture has the time zone of whoever made it."""
    return text and datetime.strptime(text, "%Y-%m-%d %H:%M:%S%z" if text[4] == "-" else "%d %b %Y %H:%M:%S%z")


def _are_tied(one, other, document, application):
    units = [unit for each in document["applications"].values() for unit in each.get("units", {}).items()]
    units += [unit for _, each in units for unit in each.get("subordinates", {}).items()]
    shown = [
        unit["workload-status"]
        for name, unit in units
        if name.startswith(f"{application}/") and "workload-status" in unit
    ]
    lent = [(each.get("current"), each.get("message")) for each in shown]
    pair = [(each.get("current"), each.get("message")) for each in (one, other)]
    return pair[0][0] == pair[1][0] and all(each in lent for each in pair)
