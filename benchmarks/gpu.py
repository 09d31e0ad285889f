"""Checks CUDA against the CPU, and prints examples per second for each model and path.

    python -m benchmarks.gpu [--device cpu] [--batch N] [--seconds S | --check-only] [--tuned]
                             [CASE ...]

It needs only torch, numpy, numba and xxhash. With `--device cpu`, the GPU's code runs small on the
CPU, without graphs, compilation or bfloat16. That tries the command, and times no GPU.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle

import numpy as np
import torch

from benchmarks import gpu_imports, gpu_recapture, gpu_rows  # noqa: F401
from benchmarks.gpu_cases import (
    BFLOAT16,
    CHECKED_STEPS,
    CPU,
    DRAWN,
    FLOAT32,
    Outcome,
    Ranking,
    Retriever,
    changes_from,
    move,
    paper_dfn,
    ranker_weights,
    unirec_weights,
)
from benchmarks.rounds import print_rows
from freshrank.config.models import DeepOptions
from freshrank.config.unirec import PAPER_HISTORY, PAPER_OPTIONS
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.unirec import engines
from freshrank.models.unirec.inputs import Clicks
from freshrank.models.unirec.model import UniRec
from freshrank.models.unirec.sampling import BatchSampler
from freshrank.schema.heads import heads_with

HEADER = ["Model", "Minibatch", "Path", "Steps, examples/s", "`learn`, examples/s"]
HEADER += ["Output error", "Weight error", "Check"]

# Given a device and the seconds for each rate, or None for no rates, it gives a row for each path.
Measurement = Callable[[torch.device, float | None], Iterator[list[str]]]


_LARGE = {"wide-deep-large", "dfn-paper", "unirec-paper"}
_OWN = "benchmarks.gpu_rankers"


def cases(batch: int, tuned: bool) -> dict[str, Measurement]:
    large = Ranking("wide-deep", deep=DeepOptions(minibatch=batch))
    kinds = heads_with({"like": False, "watch_ms": True})

    def untimed(ranker: Ranking) -> Measurement:
        return lambda device, _: measure_ranker(ranker, device, None)

    return {
        "wide-deep": partial(measure_ranker, Ranking("wide-deep"), tuned=tuned),
        "dfn": partial(measure_ranker, Ranking("dfn"), tuned=tuned),
        "unirec": partial(measure_unirec, Retriever()),
        "heads": untimed(Ranking("dfn", heads=kinds)),
        "batch-norm": partial(measure_ranker, Ranking(f"{_OWN}:Normalised")),
        "dropout": untimed(Ranking(f"{_OWN}:Dropping", tolerance=DRAWN)),
        "moves": partial(check_moves, Ranking(f"{_OWN}:Normalised", heads=kinds)),
        "busy": partial(check_busy, Ranking("dfn", sizes=4)),
        "recapture": lambda device, _: gpu_recapture.check(device),
        "uncapturable": untimed(Ranking(f"{_OWN}:Waiting", has_graphs=False)),
        "wide-deep-large": partial(measure_ranker, large, tuned=tuned),
        "dfn-paper": partial(measure_ranker, paper_dfn(batch), tuned=tuned),
        "unirec-paper": partial(measure_unirec, Retriever(PAPER_OPTIONS, PAPER_HISTORY)),
    }


def rate(examples: int, works: Iterator[Callable[[], object]], seconds: float) -> str:
    """By the wall clock, until the device is done. The first work only warms up."""

    def timed(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    timed(next(works))
    times = [timed(next(works))]
    while sum(times) < seconds:
        times.append(timed(next(works)))
    return f"{examples / np.median(times):,.0f}"


def measure_ranker(
    ranker: Ranking, device: torch.device, seconds: float | None, tuned: bool = False
) -> Iterator[list[str]]:
    """Each path trains on the same rows. Its weights must change as the CPU's do, and a CPU worker
    that loads its checkpoint must give its logits."""
    size, expected = ranker.deep.minibatch, None
    paths = [("CPU", Engine, CPU), ("eager", Engine, device), ("graphs", GraphedEngine, device)]
    for path, kind, where in paths + [("tuned", GraphedEngine, device)] * tuned:
        if path == "tuned":
            torch.compiler.reset()
        model, engine = ranker.build(kind, where, tuned=path == "tuned")
        changes = changes_from(partial(ranker.learn_and_grow, model), *ranker_weights(engine))
        outcome = ranker.outcome(model, engine, changes)
        expected = expected or outcome
        rounded = isinstance(engine, GraphedEngine) and engine.bfloat16
        checked = outcome.check(expected, BFLOAT16 if rounded else ranker.tolerance)
        if seconds is None:
            yield [f"{size:,}", path, "", "", *checked]
            continue

        steps = max(4, 4096 // size) if where != CPU else max(2, int(1024 * seconds) // size)
        whole = rate(steps * size, (ranker.learn(model, steps, n) for n in count(1)), seconds)
        alone = rate(steps * size, cycle([network_steps(ranker, engine, steps)]), seconds)
        yield [f"{size:,}", path, alone, whole, *checked]


def network_steps(ranker: Ranking, engine: Engine, steps: int) -> Callable[[], None]:
    """From gathered rows on the host to updated weights, with the logits read back between."""
    minibatches = [ranker.probe(engine, seed) for seed in range(steps)]
    outcomes = ranker.outcomes(engine)

    def work() -> None:
        for minibatch in minibatches:
            engine.predict(minibatch, to_learn=True)
            engine.learn(minibatch, outcomes)

    return work


def check_moves(ranker: Ranking, device: torch.device, _: object) -> Iterator[list[str]]:
    """A checkpoint goes from the device to a CPU, and back under the graphs that it left. Then
    comes a step that is not finite. All must end as on a CPU alone."""

    def train(kind: type[Engine], where: torch.device) -> Outcome:
        (model, engine), (other, _) = ranker.build(kind, where), ranker.build(Engine, CPU)

        def take_turns() -> None:
            for seed, (source, target) in enumerate([(model, other), (other, model)]):
                ranker.learn(source, CHECKED_STEPS, seed)()
                move(source, target)
            before = [engine.adam.weights.values.clone(), engine.buffers.table.values.clone()]
            engine.learn(ranker.probe(engine), ranker.outcomes(engine, linear=np.nan))
            after = [engine.adam.weights.values, engine.buffers.table.values]
            assert all(map(torch.equal, before, after)), "a step that was not finite left a trace"
            assert engine.adam.dropped.values.item() == 1
            ranker.learn(model, CHECKED_STEPS, seed=2)()

        return ranker.outcome(model, engine, changes_from(take_turns, *ranker_weights(engine)))

    checked = train(GraphedEngine, device).check(train(Engine, CPU), FLOAT32)
    yield [f"{ranker.deep.minibatch:,}", "graphs", "", "", *checked]


def check_busy(ranker: Ranking, device: torch.device, _: object) -> Iterator[list[str]]:
    """Minibatches of slates that have grown, are short, or stand for more rows than they have."""

    def train(kind: type[Engine], where: torch.device) -> Outcome:
        model, engine = ranker.build(kind, where)

        def take_steps() -> None:
            for seed, (size, stands_for) in enumerate([(4, 1), (1, 4), (0.1, 1), (2, 1)]):
                rows = int(size * ranker.deep.minibatch)
                minibatch = ranker.probe(engine, seed, rows, slate=10)
                engine.learn(minibatch, ranker.outcomes(engine, rows=rows, stands_for=stands_for))

        return ranker.outcome(model, engine, changes_from(take_steps, *ranker_weights(engine)))

    checked = train(GraphedEngine, device).check(train(Engine, CPU), FLOAT32)
    yield [f"{ranker.sizes * ranker.deep.minibatch:,}", "graphs", "", "", *checked]


def measure_unirec(
    case: Retriever, device: torch.device, seconds: float | None
) -> Iterator[list[str]]:
    """Checked as a ranker is, but for its random draws. It is timed with them."""
    size, expected = case.options.minibatch, None
    steps = max(2, 2048 // size) if device != CPU else 2
    for path, kind, where in (
        ("CPU", engines.Engine, CPU),
        ("graphs", engines.GraphedEngine, device),
    ):
        model = case.without_draws(kind, where)
        learn = partial(model.learn, case.clicks(CHECKED_STEPS, seed=0))
        outcome = case.outcome(model, changes_from(learn, *unirec_weights(model)))
        expected = expected or outcome
        checked = outcome.check(expected, FLOAT32)
        if seconds is None:
            yield [f"{size:,}", path, "", "", *checked]
            continue

        model = case.build(kind, where)
        works = (partial(model.learn, case.clicks(steps, seed)) for seed in count(1))
        whole = rate(steps * size, works, seconds)
        minibatches = [case.clicks(1, seed) for seed in range(steps)]
        alone = rate(steps * size, cycle([unirec_steps(model, minibatches)]), seconds)
        yield [f"{size:,}", path, alone, whole, *checked]


def unirec_steps(model: UniRec, minibatches: list[Clicks]) -> Callable[[], None]:
    """From sampled batches on the host to updated weights."""
    sampler, random = BatchSampler(model.options, gpu_rows.Items()), np.random.default_rng(0)
    sampler.attributes = gpu_rows.attributes
    batches = [sampler.sample(clicks, model.prior(), 0.5, random) for clicks in minibatches]

    def work() -> None:
        for batch in batches:
            model.engine.learn(batch, random)

    return work


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(cases(1, False)))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, help="of the large cases: 16,384, or 256 on a CPU")
    parser.add_argument("--seconds", type=float, help="for each rate: 2, or 0 on a CPU")
    parser.add_argument("--check-only", action="store_true", help="time nothing; no large cases")
    parser.add_argument("--tuned", action="store_true", help="also compile, which takes minutes")
    given = parser.parse_args(arguments)
    cuda = given.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu tries the same code without one")
    known = cases(given.batch or (16_384 if cuda else 256), given.tuned)
    if unknown := set(given.names) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    device, seconds = (
        torch.device(given.device),
        2 * cuda if given.seconds is None else given.seconds,
    )

    torch.set_num_threads(1)
    print(torch.cuda.get_device_name() if cuda else "No GPU", "with torch", torch.__version__)
    rows = []
    for name in given.names or [one for one in known if not (given.check_only and one in _LARGE)]:
        started = time.perf_counter()
        try:
            for row in known[name](device, None if given.check_only else seconds):
                rows.append([name, *row])
                print(*rows[-1], f"({time.perf_counter() - started:.0f} s)", file=sys.stderr)
        except Exception:  # a GPU is scarce: one fault must not cost the other cases their turn
            traceback.print_exc()
            rows.append([name, *[""] * (len(HEADER) - 2), "FAILED"])
    print_rows(HEADER, rows)
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
