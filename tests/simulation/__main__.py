"""`python -m tests.simulation COUNT [FIRST]` runs many seeds, and lists those that break a promise."""

import sys

from cachewatch.base._errors import leaves

from .system import simulate

count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
failed = 0
for seed in range(first, first + count):
    try:
        simulate(seed)
    except Exception as error:
        failed += 1
        print(f"seed {seed}: {leaves(error)[0]!r:.600}", flush=True)
print(f"{count - failed} passed, {failed} failed")
sys.exit(failed > 0)
