"""CUDA graphs: hundreds of small kernels for the price of one launch."""
# mypy: allow-untyped-calls

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

import torch

Work = Callable[[], object]

_POOLED_STREAMS = 32  # torch hands out the same ones in turn

_taken: WeakValueDictionary[int, torch.cuda.Stream] = WeakValueDictionary()


class UncapturableError(RuntimeError):
    """The work cannot be made a graph, but may still be run as it is."""


def own_stream(device: torch.device) -> torch.cuda.Stream | None:
    """A stream that no other graphs of ours use while it is kept, if there is one.

    From torch 2.12, destroying a graph frees the cuBLAS workspace of its stream, which all graphs
    that were captured there share.
    """
    for _ in range(_POOLED_STREAMS if device.type == "cuda" else 0):
        stream = torch.cuda.Stream(device)
        if _taken.setdefault(stream.cuda_stream, stream) is stream:
            return stream
    return None


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Work goes there, in order with the work before and after it.

    Autograd ties a weight to the stream of its first use, so all of a module's training belongs on
    the stream that captures it.
    """
    if stream is None:
        yield
        return
    usual = torch.cuda.current_stream(stream.device)
    stream.wait_stream(usual)
    try:
        # Autograd's own thread would begin with no CUDA context, which cuBLAS warns of.
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        usual.wait_stream(stream)


def capture(
    device: torch.device,
    warm_up: Work,
    *works: Work,
    random: torch.Generator | None = None,
    stream: torch.cuda.Stream | None = None,
) -> list[Work]:
    """Return a fast way to repeat each work, which reads and writes the same tensors each time.

    `warm_up` must do whatever they would do only once, such as compiling, and change nothing.
    A work may draw from `random` and from torch's default generator. `stream` is from `own_stream`,
    and has no other graphs. Other devices have no graphs, and run the works as given.
    """
    if device.type != "cuda":
        return list(works)
    gc.collect()  # destroying a graph would spoil a capture that is under way
    if (stream := stream or own_stream(device)) is None:
        raise UncapturableError(f"{_POOLED_STREAMS} other models in this process have graphs")
    with on_stream(stream):
        for _ in range(2):
            warm_up()
        if _waits_for_the_device(warm_up):
            raise UncapturableError(
                "it waits for the GPU, as .item(), .cpu(), indexing by a mask or by a list, and "
                "torch.tensor(...) do"
            )
        gc.collect()
        # One pool, so that a later graph may read what an earlier one leaves.
        pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in works]
        try:
            for graph, work in zip(graphs, works, strict=True):
                # Newer versions of torch find the generator themselves, and will drop this call.
                if random and hasattr(graph, "register_generator_state"):
                    graph.register_generator_state(random)
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    work()
        except RuntimeError as error:
            raise UncapturableError(str(error).partition("\n")[0]) from error
    return [partial(_replay, graph, stream) for graph in graphs]


def _replay(graph: torch.cuda.CUDAGraph, kept: torch.cuda.Stream) -> None:
    graph.replay()


def _waits_for_the_device(work: Work) -> bool:
    """This is found out beforehand, since a failed capture can leave torch in a bad state.

    Torch warns of every thread's waits, and only this one's would spoil a capture.
    """
    before, waiting = torch.cuda.get_sync_debug_mode(), set()

    def note(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing" in str(message):
            waiting.add(threading.get_ident())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return threading.get_ident() in waiting
