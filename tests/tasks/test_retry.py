"""Trying again: how long it waits, what it logs, and when it stops."""

from itertools import pairwise

import pytest
import trio

from cachewatch.tasks import FailureLog, retry


async def test_delays_double_to_the_longest_and_start_over_after_a_long_attempt(autojump_clock, caplog):
    lengths, starts = [0, 0, 0, 0, 5, 0], []

    async def attempt():
        starts.append(trio.current_time())
        if len(starts) > len(lengths):
            return "done"
        await trio.sleep(lengths[len(starts) - 1])
        raise OSError("down")

    assert await retry(attempt, OSError, FailureLog("writing"), delays=(1, 4)) == "done"
    for (before, after), length, delay in zip(pairwise(starts), lengths, [1, 2, 4, 4, 1, 2], strict=True):
        assert 0.8 * delay <= after - before - length <= delay
    assert caplog.messages == ["writing failed: OSError: down"]


@pytest.mark.parametrize(("error", "give_up"), [(ValueError, False), (OSError, True)])
async def test_another_error_or_giving_up_ends_it_at_once(autojump_clock, error, give_up):
    async def attempt():
        raise error

    with trio.fail_after(0.01), pytest.raises(error):
        await retry(attempt, OSError, FailureLog("writing"), give_up=lambda: give_up)
