"""Run many seeds, and list those that break a promise. Each line of progress holds even if the run is then stopped."""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from cachewatch.base._errors import leaves

from .seeds import simulate

_PROGRESS_SECONDS = 10
#: For one seed. A deadlock takes no CPU, and on a busy machine a sound seed may wait long for some.
_LIMITS = {signal.ITIMER_PROF: 60, signal.ITIMER_REAL: 1200}


def prepare():
    def give_up(*_):
        raise TimeoutError("it does not end")

    signal.signal(signal.SIGPROF, give_up)
    signal.signal(signal.SIGALRM, give_up)
    gc.freeze()
    gc.set_threshold(50_000)


def attempt(seed):
    for timer, seconds in _LIMITS.items():
        signal.setitimer(timer, seconds)
    try:
        simulate(seed)
    except Exception as error:
        return f"seed {seed}: {leaves(error)[0]!r:.600}"
    finally:
        for timer in _LIMITS:
            signal.setitimer(timer, 0)
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed (default: 0)")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    arguments = parser.parse_args()
    if arguments.count < 1 or arguments.jobs < 1:
        parser.error("the count and --jobs must be at least 1")
    first, done, failed, began = arguments.first, 0, 0, time.monotonic()

    def report():
        span = f"seeds {first} to {first + done - 1}"
        print(f"{span}: {done - failed} passed, {failed} failed, in {time.monotonic() - began:.0f} s", flush=True)
        return time.monotonic() + _PROGRESS_SECONDS

    report_at, stops = began + _PROGRESS_SECONDS, []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stops.append(True))  # the workers inherit this, and finish their seeds
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork"), prepare) as pool:
        for failure in pool.map(attempt, range(first, first + arguments.count)):
            done, failed = done + 1, failed + bool(failure)
            if failure:
                print(failure, flush=True)
            if stops:
                print(f"stopped; to go on: {parser.prog} {arguments.count - done} {first + done}")
                pool.shutdown(cancel_futures=True)
                break
            if time.monotonic() >= report_at:
                report_at = report()
    report()
    return failed > 0 or done < arguments.count


if __name__ == "__main__":
    sys.exit(main())
