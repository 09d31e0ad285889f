"""CUDA graphs: hundreds of small kernels for the price of one launch."""
# mypy: allow-untyped-calls

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

Work = Callable[[], object]


def capture(
    device: torch.device, warm_up: Work, *works: Work, random: torch.Generator | None = None
) -> list[Work]:
    """Return a fast way to repeat each work, which reads and writes the same tensors each time.

    `warm_up` must do whatever they would do only once, such as compiling, and change nothing.
    A work may draw from `random` alone. Other devices have no graphs, and run the works as given.
    """
    if device.type != "cuda":
        return list(works)
    # Autograd's own thread would begin with no CUDA context, which cuBLAS warns of.
    with torch.autograd.set_multithreading_enabled(False):
        computing, capturing = torch.cuda.current_stream(device), _side_stream(device)
        capturing.wait_stream(computing)
        with torch.cuda.stream(capturing):
            for _ in range(3):  # as torch's own `make_graphed_callables` does
                warm_up()
        computing.wait_stream(capturing)
        # One pool, so that a later graph may read what an earlier one leaves.
        pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in works]
        with _safe_from_other_graphs():
            for graph, work in zip(graphs, works, strict=True):
                if random:
                    graph.register_generator_state(random)
                with torch.cuda.graph(graph, pool, capturing, capture_error_mode="thread_local"):
                    work()
    return [graph.replay for graph in graphs]


@contextmanager
def _safe_from_other_graphs() -> Iterator[None]:
    """Destroying a graph spoils a capture that is under way. From torch 2.12 it also frees the
    cached cuBLAS workspaces of its stream, so each capture must take its own from its pool."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same: autograd ties each weight to the stream that first used it."""
    return torch.cuda.Stream(device)
