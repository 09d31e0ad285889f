"""The engine's own passes as three CUDA graphs: predicting, training forward, and the update.

Nothing here waits for the device. The host does so only to collect logits, which FTRL needs.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array
from freshrank.models.engines import graphs
from freshrank.models.engines.engine import Engine, Tape
from freshrank.models.engines.reader import Minibatch
from freshrank.models.engines.staging import Shape, Staging
from freshrank.models.nn.losses import Outcomes
from freshrank.models.rankers.base import Inputs, Ranker
from freshrank.models.rankers.building import Built
from freshrank.models.rankers.dfn import Dfn
from freshrank.schema.heads import Heads

_HEADROOM = 1.25
_LOSSES_BY_ROW = Ranker.loss, Dfn.loss

_log = logging.getLogger(__name__)


class _Captured(NamedTuple):
    columns: Staging
    outcomes: Staging
    logits: dict[bool, Tensor]  # where the first two graphs leave them, by whether they record
    predict: graphs.Work
    forward: graphs.Work
    update: graphs.Work


class GraphedEngine(Engine):
    """The engine for a GPU. What no graph can do, it does one operation at a time.

    A graph's shapes are fixed, so rows are padded, which is harmless in eval mode. In training
    they have no weight, but could still reach a running statistic or a loss that compares rows.
    A ranker that may have either trains only full minibatches in the graphs, which then never grow.
    """

    def __init__(
        self,
        built: Built,
        heads: Heads,
        options: DeepOptions,
        device: torch.device,
        threads: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__(built, heads, options, device, threads, seed)
        kind = type(self.ranker)
        self._trains_padded = kind.same_in_training and kind.loss in _LOSSES_BY_ROW
        sizes = max(options.max_minibatch // options.minibatch, 1) if self._trains_padded else 1
        self.rows_at_once = self._max_minibatch = sizes * options.minibatch
        self.uses_graphs = self.ranker.capturable
        is_tuned = options.tuned_cuda and device.type == "cuda"
        self.bfloat16 = is_tuned and torch.cuda.is_bf16_supported(including_emulation=False)
        self.compiled = torch.compile(self.ranker) if is_tuned else self.ranker
        self._is_capturing = False
        self._stream = graphs.own_stream(device)
        self._shapes: list[Shape] = []
        self._captured: _Captured | None = None
        self._in_graph: Minibatch | None = None  # the one whose forward pass is recorded there

    def _predict(self, minibatch: Minibatch, record: bool) -> Tensor:
        rows, self._in_graph = len(minibatch.dense), None
        if not (captured := self._graphs_for(minibatch)):
            return super()._predict(minibatch, record=False)
        captured.columns.send(minibatch.columns())
        if record := record and self._trains_in_graphs(rows):
            captured.forward()
            self._in_graph = minibatch
        else:
            captured.predict()
        return captured.logits[record][:rows].clone()  # the next replay writes over them

    def _learn(self, minibatch: Minibatch, outcomes: Outcomes[Array]) -> None:
        recorded, self._in_graph = self._in_graph, None
        fits = self._trains_in_graphs(len(minibatch.dense))
        if not (captured := self._graphs_for(minibatch) if fits else None):
            with graphs.on_stream(self._stream):
                super()._learn(minibatch, outcomes)
            return
        if recorded is not minibatch:
            captured.columns.send(minibatch.columns())
            captured.forward()
        captured.outcomes.send([*outcomes, np.array([self._pace(outcomes)], np.float32)])
        captured.update()

    def _trains_in_graphs(self, rows: int) -> bool:
        return self._trains_padded or rows == self.rows_at_once

    def _forward(self, inputs: Inputs) -> object:
        if not self._is_capturing:  # shapes that vary would each be compiled anew
            return super()._forward(inputs)
        # A cached cast would be left out of the graph, and the weights in it would never change.
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        with torch.autocast(kind, torch.bfloat16, self.bfloat16, cache_enabled=False):
            return self.compiled(inputs)

    def _graphs_for(self, minibatch: Minibatch) -> _Captured | None:
        if not self.uses_graphs or len(minibatch.dense) > self.rows_at_once:
            return None
        if (shapes := self._room_for(minibatch)) != self._shapes or not self._captured:
            self._captured, self._shapes = None, shapes  # a stream has one set of graphs at a time
            try:
                with torch.inference_mode(False):
                    self._captured = self._capture(minibatch)
            except graphs.UncapturableError as error:
                self.uses_graphs = False
                name = type(self.ranker).__name__
                _log.warning("%s trains without CUDA graphs, and so more slowly: %s", name, error)
        return self._captured

    def _room_for(self, minibatch: Minibatch) -> list[Shape]:
        """The shapes of its columns. Growing takes a new capture, so it leaves room to grow on."""
        rows, spec = self.rows_at_once, self.ranker.spec
        shapes: list[Shape] = [(rows, spec.dense_width), (rows * spec.fields,)]
        fields, *items = minibatch.bags
        sizes = [len(fields.values)]
        sizes += [size for own in items for size in (len(own.starts) - 1, len(own.values))]
        had = [shape[0] for shape in self._shapes[len(shapes) :][: len(sizes)]] or [0] * len(sizes)
        grows = not self._shapes or any(size > old for size, old in zip(sizes, had, strict=True))
        for size, old in zip(sizes, had, strict=True):
            full = size * rows / len(minibatch.dense)
            shapes.append((max(old, int(_HEADROOM * full) + 1) if grows else old,))
        if minibatch.sequences:
            by_position = len(spec.read), rows, spec.history
            shapes += [(rows,), (rows,), *[by_position] * 3]
        return shapes

    def _capture(self, example: Minibatch) -> _Captured:
        rows, heads = self.rows_at_once, self.ranker.spec.heads
        columns = Staging(self._shapes, example.columns(), self.device)
        columns.send(example.columns())
        shapes: list[Shape] = [(rows, one) for one in (self.outputs, heads, heads, self.outputs)]
        outcomes = Staging([*shapes, (1,)], [np.zeros(0, np.float32)] * 5, self.device)
        given, pace = Outcomes(*outcomes.tensors[:-1]), outcomes.tensors[-1][0]
        logits: dict[bool, Tensor] = {}
        tapes: list[Tape] = []

        def predict() -> None:
            with self._capturing(), torch.no_grad():
                logits[False] = self._logits(self.reader.from_columns(columns.tensors).inputs)

        def forward() -> None:
            with self._capturing(), self._training(rows), torch.enable_grad():
                tapes[:] = [self._record(self.reader.from_columns(columns.tensors))]
            logits[True] = tapes[0].logits.detach()

        def update() -> None:
            with self._training(rows):
                self._update(tapes.pop(), given, pace)

        def warm_up() -> None:
            predict()
            try:
                forward()
                with self._training(rows):
                    self._gradients(tapes.pop(), given)
            finally:
                if self.buffers:
                    self.buffers.keep_if(self.buffers.collect() & False)

        if self.buffers:
            self.buffers.save()
        works = predict, forward, update
        replays = graphs.capture(self.device, warm_up, *works, stream=self._stream)
        return _Captured(columns, outcomes, logits, *replays)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        self._is_capturing = True
        try:
            yield
        finally:
            self._is_capturing = False
