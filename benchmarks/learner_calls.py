"""How fast a `Learner` takes events one call at a time, on SIMULATED slates of ten."""

import argparse
import time

import numpy as np

from freshrank import Learner

START_MS, SLATE = 1_767_225_600_000, 10


def send(learner: Learner, first: int, slates: int, users: int) -> int:
    """Return the number of calls."""
    rng = np.random.default_rng(first)
    shown = rng.integers(5000, size=(slates, SLATE)).tolist()
    owners, clicked = rng.integers(users, size=slates).tolist(), rng.random(slates) < 0.5
    for number, (user, items) in enumerate(zip(owners, shown, strict=True)):
        ts = START_MS + 100 * (first + number)
        learner.impression(user, items, ts=ts)
        if clicked[number]:
            learner.click(user, items[0], ts=ts + 2000)
    return slates + int(clicked.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--slates", type=int, default=20_000)
    parser.add_argument("--users", type=int, default=1000)
    args = parser.parse_args()
    with Learner(model=args.model) as learner:
        send(learner, 0, 1000, args.users)
        learner.advance()  # which loads the kernels
        started = time.process_time()
        calls = send(learner, 1000, args.slates, args.users)
        sent = time.process_time()
        learner.advance()
        applied = time.process_time()
    print(f"{calls / (sent - started):,.0f} calls a second of CPU time")
    print(f"{args.slates * SLATE / (applied - sent):,.0f} shown items a second in advance")


if __name__ == "__main__":
    main()
