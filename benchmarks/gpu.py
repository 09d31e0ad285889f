"""Checks CUDA against the CPU, and prints examples per second for each model and path.

    python -m benchmarks.gpu [--device cpu] [--batch N] [--seconds S] [CASE ...]

It needs only torch, numpy and numba. With `--device cpu`, the GPU's code runs small on the CPU,
without graphs, compilation or bfloat16. That tries the command, and says nothing of its speed.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import gpu_rows
from benchmarks.rounds import print_rows
from freshrank.columns import Array, length
from freshrank.models import dense, tables
from freshrank.models.cpu.engine import CpuEngine
from freshrank.models.gpu.engine import GpuEngine
from freshrank.models.gpu.graphed import GraphedEngine
from freshrank.models.gpu.tuned import TunedEngine
from freshrank.models.joint import Joint
from freshrank.models.network import Engine, Minibatch
from freshrank.models.optimisers import TensorTable
from freshrank.models.options import DFN_PAPER, DeepOptions, DfnOptions, ModelName, WideOptions
from freshrank.models.registry import build_network
from freshrank.models.unirec import engines
from freshrank.models.unirec.inputs import Clicks
from freshrank.models.unirec.lessons import Planner
from freshrank.models.unirec.model import UniRec
from freshrank.models.unirec.options import PAPER_HISTORY, PAPER_OPTIONS, UniRecOptions

CPU = torch.device("cpu")
HISTORY = 20
CHECKED_STEPS = 4
HEADER = ["Model", "Minibatch", "Path", "Steps, examples/s", "`learn`, examples/s"]
HEADER += ["Output error", "Weight error", "Check"]


class Tolerance(NamedTuple):
    outputs: float  # the mean difference from the CPU's at the same weights, over their spread
    changes: float  # the distance from the CPU's change to a table, as a share of that change


FLOAT32, BFLOAT16 = Tolerance(1e-4, 0.1), Tolerance(0.05, 0.5)


@dataclass
class Ranker:
    model: ModelName
    history: int = HISTORY
    deep: DeepOptions = field(default_factory=DeepOptions)
    dfn: DfnOptions = field(default_factory=DfnOptions)
    wide: WideOptions = field(default_factory=WideOptions)
    threads: int = 1
    seed: int = 0
    dislike_weight: float = 10.0

    def build(self, kind: type[Engine], device: torch.device) -> tuple[Joint, Engine]:
        engine = kind(build_network(self, device), self.deep)
        return Joint(engine, self.wide, self.deep, self.dislike_weight), engine

    def learn(self, model: Joint, steps: int, seed: int, full: bool = True) -> Callable[[], object]:
        """As in a live stream, the rows that a step predicts are not those that it learns."""
        batch, labels = gpu_rows.rows(steps * self.deep.minibatch, self.history, seed)
        batch.views.history[:] *= full
        schedule = gpu_rows.schedule(labels, lag=self.deep.minibatch)
        notes = np.zeros((len(labels), model.notes_width), np.float32)
        return lambda: model.learn(batch, notes, schedule)

    def learn_and_grow(self, model: Joint) -> None:
        """Empty sequences and then full ones, for which the graphs must be captured anew."""
        for full in (False, True):
            self.learn(model, CHECKED_STEPS, seed=0, full=full)()

    def probe(self, engine: Engine, seed: int = 99) -> Minibatch:
        batch, _ = gpu_rows.rows(self.deep.minibatch, self.history, seed)
        inputs = np.random.default_rng(seed).random((length(batch), dense.WIDTH), np.float32)
        return engine.network.gather(batch, inputs, np.arange(length(batch)))


def cases(batch: int) -> dict[str, Ranker | tuple[UniRecOptions, int]]:
    paper = Ranker(
        "dfn",
        DFN_PAPER["history"],
        DeepOptions(**DFN_PAPER["deep"] | {"minibatch": batch}),
        DfnOptions(**DFN_PAPER["dfn"]),
    )
    return {
        "wide-deep": Ranker("wide-deep"),
        "wide-deep-large": Ranker("wide-deep", deep=DeepOptions(minibatch=batch)),
        "dfn": Ranker("dfn"),
        "dfn-paper": paper,
        "unirec": (UniRecOptions(), HISTORY),
        "unirec-paper": (PAPER_OPTIONS, PAPER_HISTORY),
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


class Outcome(NamedTuple):
    """Of the same training on one path."""

    own: Array  # its outputs for some rows
    restored: Array  # those of a CPU worker that loaded its checkpoint
    changes: list[Array]  # to the dense weights, and to the embeddings

    def check(self, cpu: "Outcome", tolerance: Tolerance) -> list[str]:
        """The errors of its outputs and of its changes, and whether they pass.

        Outputs are compared at the same weights. Adam's first steps follow the gradients' signs
        alone, so two trainings that differ by rounding can part ways by a whole step.
        """
        outputs = np.abs(self.own - self.restored).mean() / self.restored.std()
        pairs = zip(self.changes, cpu.changes, strict=True)
        changes = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        passed = outputs < tolerance.outputs and changes < tolerance.changes
        return [f"{outputs:.1e}", f"{changes:.1e}", "ok" if passed else "FAILED"]


def changes_from(train: Callable[[], object], *trained: TensorTable) -> list[Array]:
    before = [table.values.clone() for table in trained]
    train()
    return [(new.values - old).cpu().numpy() for new, old in zip(trained, before, strict=True)]


def measure_ranker(ranker: Ranker, device: torch.device, seconds: float) -> Iterator[list[str]]:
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
        trained = engine.adam.weights, engine.network.embeddings.vectors
        changes = changes_from(partial(ranker.learn_and_grow, model), *trained)
        worker, loaded = ranker.build(CpuEngine, CPU)
        tables.load(worker.tables(), tables.snapshot(model.tables()), whole=True)
        own, restored = (one.forward([ranker.probe(one)])[0] for one in (engine, loaded))
        outcome = Outcome(own, restored, changes)
        expected = expected or outcome
        rounded = isinstance(engine, TunedEngine) and engine.bfloat16
        checked = outcome.check(expected, BFLOAT16 if rounded else FLOAT32)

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
    options: UniRecOptions, history: int, device: torch.device, seconds: float
) -> Iterator[list[str]]:
    """Each device makes its own draws. So the check has no dropout, and begins every vector."""
    size, items, expected = options.minibatch, gpu_rows.Items(), None
    steps = max(2, 2048 // size) if device != CPU else 2

    def clicks(seed: int, steps: int = steps) -> Clicks:
        return gpu_rows.clicks(gpu_rows.rows(steps * size, history, seed)[0])

    for path, kind, where in (
        ("CPU", engines.HostEngine, CPU),
        ("eager", engines.DeviceEngine, device),
        ("graphs", engines.GraphedEngine, device),
    ):
        model = UniRec(replace(options, dropout=0), items, history, 0, where, kind)
        model.vectors.begin(np.arange(items.capacity), np.random.default_rng(0))
        trained = model.engine.adam.weights, model.vectors.tables()["vectors"]
        changes = changes_from(partial(model.learn, clicks(0, CHECKED_STEPS)), *trained)
        worker = UniRec(options, items, history, 0, CPU)
        tables.load(worker.tables(), tables.snapshot(model.tables()), whole=True)
        own, restored = (one.queries(clicks(99, 1).before) for one in (model, worker))
        outcome = Outcome(own, restored, changes)
        expected = expected or outcome
        checked = outcome.check(expected, FLOAT32)

        model = UniRec(options, items, history, 0, where, kind)
        whole = rate(steps * size, (partial(model.learn, clicks(n)) for n in count(1)), seconds)
        minibatches = [clicks(seed, 1) for seed in range(steps)]
        alone = rate(steps * size, cycle([unirec_steps(model, minibatches)]), seconds)
        yield [f"{size:,}", path, alone, whole, *checked]


def unirec_steps(model: UniRec, minibatches: list[Clicks]) -> Callable[[], None]:
    """From planned lessons on the host to updated weights."""
    planner, random = Planner(model.options, gpu_rows.Items()), np.random.default_rng(0)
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
    given = parser.parse_args(arguments)
    cuda = given.device == "cuda"
    if cuda and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu tries the same code without one")
    known = cases(given.batch or (16_384 if cuda else 256))
    if unknown := set(given.names) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    device, seconds = torch.device(given.device), given.seconds or 2 * cuda

    torch.set_num_threads(1)
    print(torch.cuda.get_device_name() if cuda else "No GPU", "with torch", torch.__version__)
    rows = []
    for name in given.names or known:
        case = known[name]
        try:
            for row in (
                measure_ranker(case, device, seconds)
                if isinstance(case, Ranker)
                else measure_unirec(*case, device, seconds)
            ):
                rows.append([name, *row])
                print(*rows[-1], file=sys.stderr)
        except Exception:  # a GPU is scarce: one fault must not cost the other cases their turn
            traceback.print_exc()
            rows.append([name, *[""] * (len(HEADER) - 2), "FAILED"])
    print_rows(HEADER, rows)
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
