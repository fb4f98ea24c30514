"""sofia-fit, optionally with one part of its method disabled. Prints the CPU seconds of the entire process.

Usage: python -m bench.tables.ablation nothing|PART ARGUMENT...
"""

import atexit
import sys
import time
from dataclasses import replace

from sofia_py.cli.fit import main

PARTS = "kernel", "neighbours", "additive", "bagging", "count-encoding", "target-transform"


def disable_part(part):
    from sofia_py.fitting import fit
    from sofia_py.fitting.additive import backfitting

    def make_reduced_plan(*arguments, make_full_plan=fit.make_fit_plan):
        plan = make_full_plan(*arguments)
        changes = {
            "kernel": {"kernel": None},
            "neighbours": {"has_neighbours": False},
            "additive": {"additive": None},
            "bagging": {"additive": plan.additive and replace(plan.additive, bag_count=1)},
            "target-transform": {"pilot": None},
        }
        return replace(plan, **changes.get(part, {}))

    fit.make_fit_plan = make_reduced_plan
    if part == "count-encoding":
        assert hasattr(backfitting, "_MIN_BINS_PER_ROW")
        backfitting._MIN_BINS_PER_ROW = float("inf")


if __name__ == "__main__":
    if (disabled_part := sys.argv.pop(1)) in PARTS:
        disable_part(disabled_part)
    atexit.register(lambda: print(time.process_time()))
    main()
