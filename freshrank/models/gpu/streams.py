"""CUDA's streams and graphs, and what stands in for them on any other device."""
# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Work = Callable[[], None]


class InOrder:
    """Does everything at once, as it is asked."""

    pinned = False

    def send(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copy from the host. Work that was asked for earlier still sees the old values."""
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)

    def capture(self, warm_up: Work, *works: Work) -> list[Work]:
        """Return a fast way to repeat each work, which reads and writes the same tensors each time.

        `warm_up` must do whatever they would do only once, such as compiling, and change nothing.
        """
        return list(works)


class CudaStreams(InOrder):
    pinned = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copying = torch.cuda.Stream(device)
        self._capturing = torch.cuda.Stream(device)

    def send(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """The bus is crossed into spare memory, while the last step may still read the targets.

        Torch reuses neither a pinned source nor that memory before the copies from it are done.
        """
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copying):
            arrived = [source.to(self._device, non_blocking=True) for source in sources]
        computing.wait_stream(self._copying)
        super().send(arrived, targets)
        for tensor in arrived:
            tensor.record_stream(computing)

    def capture(self, warm_up: Work, *works: Work) -> list[Work]:
        computing = torch.cuda.current_stream(self._device)
        self._capturing.wait_stream(computing)
        with torch.cuda.stream(self._capturing):
            for _ in range(3):  # as torch's own `make_graphed_callables` does
                warm_up()
        computing.wait_stream(self._capturing)
        # One pool, so that a later graph may read what an earlier one leaves.
        pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in works]
        for graph, work in zip(graphs, works, strict=True):
            with torch.cuda.graph(graph, pool, self._capturing, capture_error_mode="thread_local"):
                work()
        return [graph.replay for graph in graphs]
