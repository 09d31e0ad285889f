"""The models that `benchmarks.gpu` trains, and how it judges a training against the CPU's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import gpu_rows
from freshrank.config.models import DeepOptions, DfnOptions, ModelName, WideOptions
from freshrank.config.unirec import UniRecOptions
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, length
from freshrank.models.cpu.engine import CpuEngine
from freshrank.models.features import dense
from freshrank.models.joint import Joint
from freshrank.models.nn.optimisers import TensorTable
from freshrank.models.rankers.network import Engine, Minibatch
from freshrank.models.registry import build_network
from freshrank.models.unirec import engines
from freshrank.models.unirec.inputs import Clicks
from freshrank.models.unirec.model import UniRec
from freshrank.schema.features import OWN_ONLY

CPU = torch.device("cpu")
HISTORY = 20
CHECKED_STEPS = 4


class Tolerance(NamedTuple):
    outputs: float  # the mean difference from the CPU's at the same weights, over their spread
    changes: float  # the distance from the CPU's change to a table, as a share of that change


FLOAT32, BFLOAT16 = Tolerance(1e-4, 0.1), Tolerance(0.05, 0.5)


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

    def learn(
        self, model: Joint, steps: int, seed: int, full: float = 1, capped: float = 0
    ) -> Callable[[], object]:
        """The sequences are that `full`, and the `capped` share of rows train only their user's
        own weights. As in a live stream, the rows that a step predicts are not those it learns."""
        batch, labels = gpu_rows.rows(steps * self.deep.minibatch, self.history, seed)
        batch.views.history[..., round(full * self.history) :] = 0
        schedule = gpu_rows.schedule(labels, lag=self.deep.minibatch)
        is_capped = np.random.default_rng(seed).random(len(labels)) < capped
        schedule.operation[is_capped[schedule.row]] += OWN_ONLY
        notes = np.zeros((len(labels), model.notes_width), np.float32)
        return lambda: model.learn(batch, notes, schedule)

    def learn_and_grow(self, model: Joint) -> None:
        """Empty sequences and then full ones, for which the graphs must be captured anew."""
        for full in (0, 1):
            self.learn(model, CHECKED_STEPS, seed=0, full=full)()

    def probe(self, engine: Engine, seed: int = 99) -> Minibatch:
        batch, _ = gpu_rows.rows(self.deep.minibatch, self.history, seed)
        inputs = np.random.default_rng(seed).random((length(batch), dense.WIDTH), np.float32)
        return engine.network.gather(batch, inputs, np.arange(length(batch)))

    def outcome(self, model: Joint, engine: Engine, changes: list[Array]) -> Outcome:
        worker, loaded = self.build(CpuEngine, CPU)
        tables.load(worker.tables(), tables.snapshot(model.tables()), whole=True)
        own, restored = (one.forward([self.probe(one)])[0] for one in (engine, loaded))
        return Outcome(own, restored, changes)


@dataclass
class Retriever:
    options: UniRecOptions = field(default_factory=UniRecOptions)
    history: int = HISTORY

    def build(self, kind: type[engines.HostEngine], device: torch.device) -> UniRec:
        return UniRec(self.options, gpu_rows.Items(), self.history, 0, device, kind)

    def without_draws(self, kind: type[engines.HostEngine], device: torch.device) -> UniRec:
        """Each device makes its own draws. So this has no dropout, and begins every vector."""
        model = replace(self, options=replace(self.options, dropout=0)).build(kind, device)
        model.vectors.begin(np.arange(gpu_rows.ITEMS), np.random.default_rng(0))
        return model

    def clicks(self, steps: int, seed: int) -> Clicks:
        return gpu_rows.clicks(gpu_rows.rows(steps * self.options.minibatch, self.history, seed)[0])

    def outcome(self, model: UniRec, changes: list[Array]) -> Outcome:
        worker = self.build(engines.HostEngine, CPU)
        tables.load(worker.tables(), tables.snapshot(model.tables()), whole=True)
        own, restored = (one.queries(self.clicks(1, seed=99).before) for one in (model, worker))
        return Outcome(own, restored, changes)


def ranker_weights(engine: Engine) -> list[TensorTable]:
    return [engine.adam.weights, engine.network.embeddings.vectors]


def unirec_weights(model: UniRec) -> list[TensorTable]:
    return [model.engine.adam.weights, model.vectors.tables()["vectors"]]
