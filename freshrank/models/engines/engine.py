"""The engine that runs any ranker: its passes under autograd, and its optimisers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array, length
from freshrank.kernels.tables import CHANGED, Table, prefixed
from freshrank.models.engines.devices import seeded, torch_threads
from freshrank.models.engines.reader import Minibatch, Reader, Reading
from freshrank.models.features import dense
from freshrank.models.nn.buffers import Buffers
from freshrank.models.nn.losses import Outcomes, logits_and_labels
from freshrank.models.nn.optimisers import Adam
from freshrank.models.nn.parts import divide
from freshrank.models.nn.tensors import to_device
from freshrank.models.rankers.base import Inputs
from freshrank.models.rankers.building import Built, checked_logits
from freshrank.schema.features import Batch
from freshrank.schema.heads import BUILT_IN, Heads

_FEW_ROWS = 8  # fewer are too few to normalise by, so BatchNorm takes its running statistics
_STEPS_TO_GROW = 50
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


class Tape(NamedTuple):
    """A forward pass that autograd has recorded."""

    reading: Reading
    logits: Tensor


class Engine:
    """Predicts with a ranker in eval mode, and trains it in train mode, on any device.

    Training reads a whole minibatch at once, so its logits may depend on other rows. They never
    leave the engine, unless the ranker is `same_in_training`.
    """

    rows_at_once = 1700  # the most to predict in one pass; a worker's live job of lists fits

    def __init__(
        self,
        built: Built,
        heads: Heads,
        options: DeepOptions,
        device: torch.device,
        threads: int = 1,
        seed: int = 0,
    ) -> None:
        self.device = device
        self._threads = threads
        self._seed = seed
        self._options = options
        self._minibatch = options.minibatch
        self._max_minibatch = options.max_minibatch
        self._few_rows = max(2, min(_FEW_ROWS, options.minibatch))
        with torch_threads(threads), torch.inference_mode(False):
            self.ranker = built.ranker.to(device)
            self.reader = Reader(self.ranker.spec, options, device)
            self.adam = Adam(self.ranker, options.learning_rate, device)
            self.buffers = Buffers(self.ranker, device)
            self._tables = self._divided(built.owners, heads)
        self.outputs = len(heads) + self.ranker.has_score_logit
        self._recorded: tuple[Minibatch, Tape] | None = None

    def gather(self, batch: Batch, dense: Array, rows: Array) -> Minibatch:
        """`dense` has a row for each of the batch's."""
        return self.reader.gather(batch, dense, rows)

    def launch(self, minibatch: Minibatch, *, to_learn: bool = False) -> Tensor:
        """Logits that a device may still be at work on. Say `to_learn` if this is the last pass
        before the engine is to `learn` this minibatch."""
        with torch_threads(self._threads):
            return self._predict(minibatch, to_learn and self.ranker.same_in_training)

    def collect(self, launched: list[Tensor]) -> Array:
        """Wait for those logits, and return them one after another, [rows, outputs]."""
        none = np.zeros((0, self.outputs), np.float32)
        return np.concatenate([none, *(logits.cpu().numpy() for logits in launched)])

    def predict(self, minibatch: Minibatch, *, to_learn: bool = False) -> Array:
        return self.collect([self.launch(minibatch, to_learn=to_learn)])

    def learn(self, minibatch: Minibatch, outcomes: Outcomes[Array]) -> None:
        """Take one step. A device may still be at work on it afterwards."""
        with torch_threads(self._threads), torch.inference_mode(False):
            self._learn(minibatch, outcomes)
            self.reader.learn(minibatch)
        for table in self._tables.values():
            table.dirty[0] = CHANGED

    @property
    def steps(self) -> int:
        return self.reader.whitening.steps

    def may_grow(self, rows: int, stands_for: float, steps: int) -> bool:
        """Whether the minibatch that follows so many `steps` may take on more rows in busy times.
        A young network needs its steps more than it needs speed, so the labels that a sample has
        left out count too."""
        most = self._minibatch * (1 + steps // _STEPS_TO_GROW)
        return rows + self._minibatch <= self._max_minibatch and stands_for < most

    def attention(self, batch: Batch) -> Array | None:
        """How each row's item shares its attention within each sequence, if the ranker says."""
        if not (rows := length(batch)):
            return None
        minibatch = self.gather(batch, np.zeros((rows, dense.WIDTH), np.float32), np.arange(rows))
        with torch_threads(self._threads), torch.no_grad():
            weights = self.ranker.attention(self.reader.read(minibatch).inputs)
        return None if weights is None else weights.cpu().numpy()

    def tables(self) -> dict[str, Table]:
        return prefixed("network", self._tables) | self.reader.tables()

    def _predict(self, minibatch: Minibatch, record: bool) -> Tensor:
        self._recorded = None
        if record:
            with torch.inference_mode(False):
                self._recorded = minibatch, self._record(self.reader.read(minibatch))
            return self._recorded[1].logits.detach()
        # Inference mode is faster, but what a module keeps from it cannot be trained on.
        with torch.inference_mode() if self.ranker.same_in_training else torch.no_grad():
            return self._logits(self.reader.read(minibatch).inputs)

    def _learn(self, minibatch: Minibatch, outcomes: Outcomes[Array]) -> None:
        (recorded, tape), self._recorded = self._recorded or (None, None), None
        with self._training(len(minibatch.dense)):
            if tape is None or recorded is not minibatch:
                tape = self._record(self.reader.read(minibatch))
            self._update(tape, to_device(outcomes, self.device), self._pace(outcomes))

    def _pace(self, outcomes: Outcomes[Array]) -> float:
        """A large minibatch steps further, and a sample as far as the rows that it stands for."""
        stands_for = min(float(outcomes.weights.max(1).sum()), self._options.max_minibatch)
        return math.sqrt(max(len(outcomes.weights), stands_for, self._minibatch) / self._minibatch)

    def _logits(self, inputs: Inputs) -> Tensor:
        logits = self._forward(inputs)
        self.adam.reclaim()
        return checked_logits(self.ranker, logits, len(inputs.dense))

    def _forward(self, inputs: Inputs) -> object:
        return self.ranker(inputs)

    def _record(self, reading: Reading) -> Tape:
        if self.buffers:
            self.buffers.save()
        return Tape(reading, self._logits(reading.inputs))

    def _gradients(self, tape: Tape, outcomes: Outcomes[Tensor]) -> tuple[Tensor, ...]:
        """Of the weights, and of each part of the embeddings."""
        loss = self.ranker.loss(*logits_and_labels(tape.logits, outcomes))
        return self.adam.gradients(loss.sum(), *(one.vectors for one in tape.reading.embedded))

    def _update(self, tape: Tape, outcomes: Outcomes[Tensor], pace: float | Tensor) -> None:
        """A step that is not finite leaves both the weights and the buffers as they were."""
        grad_weights, *grad_embedded = self._gradients(tape, outcomes)
        if self.buffers:
            grad_weights = grad_weights.where(self.buffers.collect(), torch.nan)
            self.buffers.keep_if(self.adam.apply(grad_weights, pace))
        else:
            self.adam.apply(grad_weights, pace)
        for embedded, gradient in zip(tape.reading.embedded, grad_embedded, strict=True):
            embedded.train(gradient)

    @contextmanager
    def _training(self, rows: int) -> Iterator[None]:
        """On a CPU, random draws follow from the seed and the step, so a restart repeats them."""
        if self.ranker.same_in_training:
            yield
            return
        self.ranker.train()
        for module in self.ranker.modules() if rows < self._few_rows else ():
            if isinstance(module, _BATCH_NORMS):
                module.eval()
        try:
            step = self._seed, self.steps
            with seeded(hash(step)) if self.device.type == "cpu" else nullcontext():
                yield
        finally:
            self.ranker.eval()

    def _divided(self, owners: dict[str, Array], heads: Heads) -> dict[str, Table]:
        """The ranker's tables, with each declared kind's weights in tables of their own."""
        kinds = [head.column for head in heads[len(BUILT_IN) :]]
        named = self.ranker.named_parameters()
        trained = [owners[name].ravel() for name, one in named if owners and one.requires_grad]
        weight_owners = np.concatenate(trained) if trained else None
        tables: dict[str, Table] = {
            **divide("weights", self.adam.weights, weight_owners, kinds),
            **divide("moments", self.adam.moments, weight_owners, kinds),
            "steps": self.adam.steps,
            "dropped": self.adam.dropped,
        }
        if self.buffers:
            buffer_owners = self.buffers.by_byte(owners) if owners else None
            tables |= divide("buffers", self.buffers.table, buffer_owners, kinds)
        return tables
