"""The models that `benchmarks.gpu` trains, and how it judges a training against the CPU's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks import gpu_rows
from freshrank.config.models import DFN_PAPER, DeepOptions, DfnOptions, WideOptions
from freshrank.config.unirec import UniRecOptions
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, length
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.graphed import GraphedEngine
from freshrank.models.engines.reader import Minibatch
from freshrank.models.features import dense
from freshrank.models.joint import Joint
from freshrank.models.nn.losses import Outcomes, outcomes_of
from freshrank.models.rankers.dfn import GATE_GAIN, Dfn
from freshrank.models.registry import build_engine
from freshrank.models.unirec import engines
from freshrank.models.unirec.inputs import Clicks
from freshrank.models.unirec.model import UniRec
from freshrank.schema.features import OWN_ONLY
from freshrank.schema.heads import BUILT_IN, Heads

CPU = torch.device("cpu")
HISTORY = 20
CHECKED_STEPS = 4


class Tolerance(NamedTuple):
    outputs: float  # the mean difference from the CPU's at the same weights, over their spread
    changes: float  # the distance from the CPU's change to a table, as a share of that change


FLOAT32, BFLOAT16 = Tolerance(1e-4, 0.1), Tolerance(0.05, 0.5)
DRAWN = Tolerance(1e-4, 0.8)  # each device makes its own draws for dropout, which gives about 0.5


class Outcome(NamedTuple):
    """Of the same training on one path."""

    own: Array  # its outputs for some rows
    restored: Array  # those of a CPU worker that loaded its checkpoint
    changes: list[Array]  # to the dense weights, the embeddings, and each buffer

    def check(self, cpu: "Outcome", tolerance: Tolerance) -> list[str]:
        """The errors of its outputs and of its changes, and whether they pass.

        Outputs are compared at the same weights. Adam's first steps follow the gradients' signs
        alone, so two trainings that differ by rounding can part ways by a whole step.
        """
        outputs = np.abs(self.own - self.restored).mean() / self.restored.std()
        changes = np.max(list(map(_distance, self.changes, cpu.changes)))
        passed = outputs < tolerance.outputs and changes < tolerance.changes
        return [f"{outputs:.1e}", f"{changes:.1e}", "ok" if passed else "FAILED"]


def _distance(found: Array, expected: Array) -> float:
    """Counts must be exact."""
    if found.dtype.kind == "i":
        return float((found != expected).any())
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def changes_from(train: Callable[[], object], *trained: Tensor) -> list[Array]:
    before = [tensor.clone() for tensor in trained]
    train()
    return [(new - old).cpu().numpy() for new, old in zip(trained, before, strict=True)]


@dataclass
class Ranking:
    """The settings of a ranker. Its linear parts stay on the host, so their tables are small."""

    model: str
    history: int = HISTORY
    deep: DeepOptions = field(default_factory=DeepOptions)
    dfn: DfnOptions = field(default_factory=DfnOptions)
    wide: WideOptions = field(default_factory=lambda: WideOptions(rows=1 << 20))
    heads: Heads = BUILT_IN
    tolerance: Tolerance = FLOAT32
    has_graphs: bool = True  # whether a GPU must be able to capture it
    sizes: int = 1  # how many times `deep.minibatch` a minibatch may grow to
    threads: int = 1
    seed: int = 0
    dislike_weight: float = 10.0

    def build(
        self, kind: type[Engine], device: torch.device, tuned: bool = False
    ) -> tuple[Joint, Engine]:
        sizes = {"max_minibatch": self.sizes * self.deep.minibatch, "counter_rows": 1 << 19}
        deep = replace(self.deep, tuned_cuda=tuned, **sizes)
        engine = build_engine(replace(self, deep=deep), device, kind)
        if isinstance(engine.ranker, Dfn):  # closed, they would hide any fault in its attention
            engine.ranker.gates.data.fill_(1 / GATE_GAIN)
        return Joint(engine, self.wide, deep, self.heads, self.dislike_weight), engine

    def learn(
        self,
        model: Joint,
        steps: float,
        seed: int,
        full: float = 1,
        capped: float = 0,
        slate: int = 1,
    ) -> Callable[[], object]:
        """The sequences are that `full`, and the `capped` share of rows train only their user's
        own weights. As in a live stream, the rows that a step predicts are not those it learns."""
        count = math.ceil(steps * self.deep.minibatch)
        batch, labels = gpu_rows.rows(count, self.history, seed, len(self.heads), slate)
        batch.views.history[..., round(full * self.history) :] = 0
        schedule = gpu_rows.schedule(labels, lag=self.deep.minibatch)
        is_capped = np.random.default_rng(seed).random(len(labels)) < capped
        schedule.operation[is_capped[schedule.row]] += OWN_ONLY
        logged = np.zeros((len(labels), model.logged_width), np.float32)
        return lambda: model.learn(batch, logged, schedule)

    def learn_and_grow(self, model: Joint) -> None:
        """Empty sequences and then full ones, for which the graphs must be captured anew. Before
        each come minibatches that are not full, down to one row."""
        for full, short in ((0, 0.5), (1, 1e-9)):
            self.learn(model, short, seed=1, full=full)()
            model.flush()
            self.learn(model, CHECKED_STEPS, seed=0, full=full)()

    def probe(self, engine: Engine, seed: int = 99, rows: int = 0, slate: int = 1) -> Minibatch:
        batch, _ = gpu_rows.rows(rows or self.deep.minibatch, self.history, seed, slate=slate)
        inputs = np.random.default_rng(seed).random((length(batch), dense.WIDTH), np.float32)
        return engine.gather(batch, inputs, np.arange(length(batch)))

    def outcomes(
        self, engine: Engine, linear: float = 0, rows: int = 0, stands_for: float = 1
    ) -> Outcomes[Array]:
        rows, heads = rows or self.deep.minibatch, len(self.heads)
        labels = np.random.default_rng(0).random((rows, heads)) < 0.3
        return outcomes_of(
            np.full((rows, engine.outputs), linear), labels, np.ones(heads), stands_for
        )

    def outcome(self, model: Joint, engine: Engine, changes: list[Array]) -> Outcome:
        worker, loaded = self.build(Engine, CPU)
        move(model, worker)
        own, restored = (one.predict(self.probe(one)) for one in (engine, loaded))
        if isinstance(engine, GraphedEngine) and engine.device != CPU:
            assert engine.uses_graphs == self.has_graphs, f"uses_graphs is {engine.uses_graphs}"
        return Outcome(own, restored, changes)


def paper_dfn(minibatch: int) -> Ranking:
    deep = DeepOptions(**DFN_PAPER["deep"] | {"minibatch": minibatch})
    return Ranking("dfn", DFN_PAPER["history"], deep, DfnOptions(**DFN_PAPER["dfn"]))


def move(source: Joint, target: Joint) -> None:
    """As a checkpoint does."""
    tables.load(target.tables(), tables.snapshot(source.tables()), whole=True)


@dataclass
class Retriever:
    options: UniRecOptions = field(default_factory=UniRecOptions)
    history: int = HISTORY

    def build(self, kind: type[engines.Engine], device: torch.device) -> UniRec:
        model = UniRec(self.options, gpu_rows.Items(), self.history, 0, device, kind)
        model.read_attributes_from(gpu_rows.attributes)
        return model

    def without_draws(self, kind: type[engines.Engine], device: torch.device) -> UniRec:
        """Each device makes its own draws. So this has no dropout, and begins every vector."""
        model = replace(self, options=replace(self.options, dropout=0)).build(kind, device)
        model.vectors.begin_on_host(np.arange(gpu_rows.ITEMS), np.random.default_rng(0))
        return model

    def clicks(self, steps: int, seed: int) -> Clicks:
        return gpu_rows.clicks(gpu_rows.rows(steps * self.options.minibatch, self.history, seed)[0])

    def outcome(self, model: UniRec, changes: list[Array]) -> Outcome:
        worker = self.build(engines.Engine, CPU)
        tables.load(worker.tables(), tables.snapshot(model.tables()), whole=True)
        own, restored = (one.queries(self.clicks(1, seed=99).before) for one in (model, worker))
        assert getattr(model.engine, "uses_graphs", True), "UniRec could not be captured"
        return Outcome(own, restored, changes)


def ranker_weights(engine: Engine) -> list[Tensor]:
    vectors = engine.reader.embeddings.vectors
    return [engine.adam.weights.values, vectors.values, *engine.ranker.buffers()]


def unirec_weights(model: UniRec) -> list[Tensor]:
    return [model.engine.adam.weights.values, model.vectors.tables()["vectors"].values]
