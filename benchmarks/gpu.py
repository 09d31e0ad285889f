"""Checks CUDA against the CPU, and prints examples per second for each model and path.

    python -m benchmarks.gpu [--device cpu] [--batch N] [--seconds S | --check-only] [CASE ...]

It needs only torch, numpy and numba. With `--device cpu`, the GPU's code runs small on the CPU,
without graphs, compilation or bfloat16. That tries the command, and says nothing of its speed.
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

from benchmarks import gpu_recapture, gpu_rows
from benchmarks.gpu_cases import (
    BFLOAT16,
    CHECKED_STEPS,
    CPU,
    FLOAT32,
    Ranker,
    Retriever,
    changes_from,
    ranker_weights,
    unirec_weights,
)
from benchmarks.rounds import print_rows
from freshrank.config.models import DFN_PAPER, DeepOptions, DfnOptions
from freshrank.config.unirec import PAPER_HISTORY, PAPER_OPTIONS
from freshrank.models.cpu.engine import CpuEngine
from freshrank.models.engines.eager import GpuEngine
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.engines.tuned import TunedEngine
from freshrank.models.rankers.network import Engine
from freshrank.models.unirec import engines
from freshrank.models.unirec.inputs import Clicks
from freshrank.models.unirec.model import UniRec
from freshrank.models.unirec.sampling import BatchSampler

HEADER = ["Model", "Minibatch", "Path", "Steps, examples/s", "`learn`, examples/s"]
HEADER += ["Output error", "Weight error", "Check"]

# Given a device and the seconds for each rate, or None for no rates, it gives a row for each path.
Measurement = Callable[[torch.device, float | None], Iterator[list[str]]]


def cases(batch: int) -> dict[str, Measurement]:
    paper = Ranker(
        "dfn",
        DFN_PAPER["history"],
        DeepOptions(**DFN_PAPER["deep"] | {"minibatch": batch}),
        DfnOptions(**DFN_PAPER["dfn"]),
    )
    large = Ranker("wide-deep", deep=DeepOptions(minibatch=batch))
    return {
        "wide-deep": partial(measure_ranker, Ranker("wide-deep")),
        "wide-deep-large": partial(measure_ranker, large),
        "dfn": partial(measure_ranker, Ranker("dfn")),
        "dfn-paper": partial(measure_ranker, paper),
        "unirec": partial(measure_unirec, Retriever()),
        "unirec-paper": partial(measure_unirec, Retriever(PAPER_OPTIONS, PAPER_HISTORY)),
        "recapture": lambda device, _: gpu_recapture.check(device),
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
    ranker: Ranker, device: torch.device, seconds: float | None
) -> Iterator[list[str]]:
    """Each path trains on the same rows. Its weights must change as the CPU's do, and a CPU worker
    that loads its checkpoint must give its logits."""
    size, expected = ranker.deep.minibatch, None
    for path, kind, where in (
        ("CPU", CpuEngine, CPU),
        ("eager", GpuEngine, device),
        ("graphs", GraphedEngine, device),
        ("tuned", TunedEngine, device),
    ):
        torch.compiler.reset()
        model, engine = ranker.build(kind, where)
        changes = changes_from(partial(ranker.learn_and_grow, model), *ranker_weights(engine))
        outcome = ranker.outcome(model, engine, changes)
        expected = expected or outcome
        rounded = isinstance(engine, TunedEngine) and engine.bfloat16
        checked = outcome.check(expected, BFLOAT16 if rounded else FLOAT32)
        if seconds is None:
            yield [f"{size:,}", path, "", "", *checked]
            continue

        steps = max(4, 4096 // size) if where != CPU else max(2, int(1024 * seconds) // size)
        whole = rate(steps * size, (ranker.learn(model, steps, n) for n in count(1)), seconds)
        alone = rate(steps * size, cycle([network_steps(ranker, engine, steps)]), seconds)
        yield [f"{size:,}", path, alone, whole, *checked]


def network_steps(ranker: Ranker, engine: Engine, steps: int) -> Callable[[], None]:
    """From gathered rows on the host to updated weights, with the logits read back between."""
    minibatches = [ranker.probe(engine, seed) for seed in range(steps)]

    def work() -> None:
        for minibatch in minibatches:
            logits, step = engine.forward([minibatch])
            step(0.1 * np.tanh(logits - 1))

    return work


def measure_unirec(
    case: Retriever, device: torch.device, seconds: float | None
) -> Iterator[list[str]]:
    """Checked as a ranker is, but for its random draws. It is timed with them."""
    size, expected = case.options.minibatch, None
    steps = max(2, 2048 // size) if device != CPU else 2
    for path, kind, where in (
        ("CPU", engines.HostEngine, CPU),
        ("eager", engines.DeviceEngine, device),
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
    """From planned lessons on the host to updated weights."""
    planner, random = BatchSampler(model.options, gpu_rows.Items()), np.random.default_rng(0)
    lessons = [planner.plan(clicks, model.prior(), 0.5, random) for clicks in minibatches]

    def work() -> None:
        for lesson in lessons:
            model.engine.learn(lesson, random)

    return work


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(cases(1)))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, help="of the large cases: 16,384, or 256 on a CPU")
    parser.add_argument("--seconds", type=float, help="for each rate: 2, or 0 on a CPU")
    parser.add_argument("--check-only", action="store_true", help="time nothing")
    given = parser.parse_args(arguments)
    cuda = given.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu tries the same code without one")
    known = cases(given.batch or (16_384 if cuda else 256))
    if unknown := set(given.names) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    device, seconds = (
        torch.device(given.device),
        2 * cuda if given.seconds is None else given.seconds,
    )

    torch.set_num_threads(1)
    print(torch.cuda.get_device_name() if cuda else "No GPU", "with torch", torch.__version__)
    rows = []
    for name in given.names or known:
        try:
            for row in known[name](device, None if given.check_only else seconds):
                rows.append([name, *row])
                print(*rows[-1], file=sys.stderr)
        except Exception:  # a GPU is scarce: one fault must not cost the other cases their turn
            traceback.print_exc()
            rows.append([name, *[""] * (len(HEADER) - 2), "FAILED"])
    print_rows(HEADER, rows)
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
