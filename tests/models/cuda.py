"""A simulated `torch.cuda`, with the rules of a capture that only a GPU would otherwise enforce."""

import inspect
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace

import torch


class Cuda:
    """Work is launched with `launch`. A graph holds on to what was launched while it captured."""

    def __init__(self):
        cuda, numbers = self, cycle(range(1, 33))

        class Stream:
            def __init__(self, device=None):
                self.device, self.cuda_stream = device, next(numbers) if device else 0

            def wait_stream(self, other):
                cuda.awaited[self.cuda_stream][other.cuda_stream] = cuda.launched[other.cuda_stream]

        self._stream, self.current = Stream, Stream()
        self.launched, self.awaited = Counter(), defaultdict(Counter)
        self.capturing, self.sync_debug_mode, self.done = None, 0, []
        self.pools, self.captured_on = [], []  # of each captured graph

    def as_torch(self):
        def graph():
            made = SimpleNamespace(works=[], generators=[])
            made.register_generator_state = made.generators.append
            made.replay = lambda: self.done.extend(made.works)
            return made

        cuda = SimpleNamespace(
            Stream=self._stream,
            CUDAGraph=graph,
            current_stream=lambda device: self.current,
            graph_pool_handle=object,
            stream=self._on,
            graph=self._capture,
            get_sync_debug_mode=lambda: self.sync_debug_mode,
            set_sync_debug_mode=lambda mode: setattr(self, "sync_debug_mode", mode),
        )
        assert all(hasattr(torch.cuda, name) for name in vars(cuda))
        return SimpleNamespace(cuda=cuda, autograd=torch.autograd)

    def launch(self, name, random=None):
        if own := self.current.cuda_stream:
            assert not torch.autograd.is_multithreading_enabled(), "a thread with no CUDA context"
        if self.capturing:
            assert not random or random in self.capturing.generators, "an unregistered generator"
            assert self.launched[own], "no warm-up on the stream that captures"
            self.capturing.works.append(name)
            return
        for other in self.launched.keys() - {own}:
            assert self.awaited[own][other] == self.launched[other], "a race between streams"
        self.launched[own] += 1
        self.done.append(name)

    def synchronise(self):
        assert not self.capturing, "a capture was spoiled"
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def destroy_graph(self):
        self.done.append("spoiled a capture" if self.capturing else "destroyed")

    @contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def _capture(self, *arguments, **named):
        given = inspect.signature(torch.cuda.graph).bind(*arguments, **named).arguments
        # In the global mode, CUDA calls from the process's other threads would fail meanwhile.
        assert given.get("capture_error_mode") == "thread_local"
        self.pools.append(given["pool"])
        self.captured_on.append(given["stream"].cuda_stream)
        with self._on(given["stream"]):
            self.capturing = given["cuda_graph"]
            yield
            self.capturing = None
