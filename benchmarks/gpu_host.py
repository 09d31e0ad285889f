"""The most that a GPU could make of `dfn` at the paper's sizes: all of `learn` on the host alone.

    python -m benchmarks.gpu_host [--minibatch N ...] [--slate N ...] [--card-us US]

It needs no GPU and measures none. The GPU's engine gathers and stages **simulated** rows as ever,
but its copies and graphs do nothing. With `--card-us`, the graphs keep a simulated card busy for so
long a row, and the host waits for it as it would for a real one.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, product
from unittest.mock import patch

import numpy as np

from benchmarks import gpu_rows
from benchmarks.gpu_cases import CPU, paper_dfn
from benchmarks.rounds import print_rows
from freshrank.models.engines import graphs, staging
from freshrank.models.engines.graphed import GraphedEngine

_ROWS_A_CALL = 8192  # as a trainer takes them from a backlog
_SHARES = 0.25, 0.25, 0.5  # of a row's time: predicting, the forward pass, and the update


class Card:
    """Does nothing, but takes `step_s` over a minibatch's three graphs."""

    def __init__(self, step_s: float) -> None:
        self.waited_s = self._done_at = 0.0
        self._step_s = step_s

    def now(self) -> float:
        """The host's CPU time, and the time that it would have waited."""
        return time.process_time() + self.waited_s

    @contextmanager
    def in_place_of_a_gpu(self) -> Iterator[None]:
        collect = GraphedEngine.collect

        def waiting(*given: object) -> object:
            self.waited_s += max(self._done_at - self.now(), 0)
            return collect(*given)

        with (
            patch.object(graphs, "capture", self._capture),
            patch.object(staging._Parcel, "deliver", lambda _: None),
            patch.object(GraphedEngine, "collect", waiting),
        ):
            yield

    def _capture(self, _: object, __: object, *works: Callable, **___: object) -> list[Callable]:
        for work in works[:2]:  # they make room for their logits
            work()
        return [partial(self._queue, share * self._step_s) for share in _SHARES]

    def _queue(self, seconds: float) -> None:
        self._done_at = max(self._done_at, self.now()) + seconds


def measure(minibatch: int, slate: int, card_us: float, calls: int) -> list[str]:
    ranker, card = paper_dfn(minibatch), Card(minibatch * card_us / 1e6)
    steps, times = max(2, _ROWS_A_CALL // minibatch), []
    with card.in_place_of_a_gpu():
        model, engine = ranker.build(GraphedEngine, CPU)
        engine._forward = lambda inputs: inputs.dense[:, : engine.outputs]
        works = (ranker.learn(model, steps, seed, slate=slate) for seed in count())
        engine.reader.note(gpu_rows.catalogue(), np.arange(gpu_rows.ITEMS))  # as if all were seen
        engine.reader.remember()
        for _ in range(2):
            next(works)()
        before_s = card.waited_s
        for _ in range(calls):
            work, started = next(works), card.now()
            work()
            times.append(card.now() - started)
    low, middle, high = np.quantile(steps * minibatch / np.array(times), [0.1, 0.5, 0.9])
    waits = (card.waited_s - before_s) / sum(times)
    return [f"{middle:,.0f}", f"{low:,.0f} to {high:,.0f}", f"{waits:.0%}"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minibatch", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--slate", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--card-us", type=float, nargs="+", default=[0])
    parser.add_argument("--calls", type=int, default=15)
    given = parser.parse_args(arguments)
    rows = [
        [*(f"{one:,}" for one in case), *measure(*case, given.calls)]
        for case in product(given.minibatch, given.slate, given.card_us)
    ]
    header = ["Minibatch", "Slate", "Simulated card, µs a row", "Ceiling, examples/s"]
    print_rows([*header, "8 calls in 10", "The host waits"], rows)


if __name__ == "__main__":
    main()
