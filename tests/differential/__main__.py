"""`cd tests; python -m differential FIRST_SEED COUNT` prints each failure, and then the outcomes of each step."""

import functools
import logging
import sys

from differential.steps import run

logging.disable(logging.WARNING)
first, count = map(int, sys.argv[1:])
tally = run(range(first, first + count), functools.partial(print, flush=True))
for (step, outcome), number in sorted(tally.items()):
    print(f"{step}: {number} {outcome}")
sys.exit(any(outcome == "failed" for _, outcome in tally))
