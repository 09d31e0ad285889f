"""How often `evaluate`'s 95% intervals hold the truth, on simulated logs.

python -m benchmarks.off_policy [--runs N] [LOGGER ...]

A run that gives no estimate counts as a miss. Exits with 1 if any coverage is under 90%.
"""

import argparse
import sys
from collections import defaultdict

import numpy as np

from tests.logged_worlds import LOGGERS, trial

_LEAST_COVERAGE = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loggers", nargs="*", metavar="LOGGER", help=", ".join(LOGGERS))
    parser.add_argument("--runs", type=int, default=100)
    given, coverages = parser.parse_args(), []
    print(f"{'':38}answered  covered  difference  mean error  margin")
    for logger in given.loggers or LOGGERS:
        outcomes = defaultdict(list)
        for seed in range(given.runs):
            for key, outcome in trial(logger, seed).items():
                outcomes[key].append(outcome)
        coverages += [] if len(outcomes) == 6 else [0]  # two contenders, three estimators
        for (name, estimator), runs in outcomes.items():
            covered, of_difference, error, margin = np.array(runs).T
            coverages += [covered.sum() / given.runs, of_difference.sum() / given.runs]
            print(
                f"{logger:11}{name:12}{estimator:15}{len(runs):8}{covered.sum():9.0f}"
                f"{of_difference.sum():12.0f}{error.mean():+12.4f}{margin.mean():8.4f}",
                flush=True,
            )
    sys.exit(int(min(coverages) < _LEAST_COVERAGE))


if __name__ == "__main__":
    main()
