"""Snapshots hold a source's identity, and one that was saved under another is not resumed."""

import pytest

import cachewatch
from cachewatch import juju, testing


@pytest.mark.parametrize(
    ("source", "saved"),
    [
        (juju.PushSource("a"), "cachewatch.juju._push.PushSource"),
        (cachewatch.PushSource("a", []), "cachewatch.pipeline._push.PushSource"),
        (testing.ScriptedSource("a", []), "cachewatch.testing._scripted.ScriptedSource"),
    ],
)
def test_a_source_keeps_the_identity_that_released_snapshots_hold(source, saved):
    assert source.identity() == saved
