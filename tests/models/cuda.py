"""A simulated `torch.cuda`, with the rules of a capture that only a GPU would otherwise enforce."""

import inspect
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch


class Stream:
    def __init__(self, device=None):
        self.launched, self.awaited = 0, {}

    def wait_stream(self, other):
        self.awaited[other] = other.launched


class Cuda:
    """Work is launched with `launch`. A graph holds on to what was launched while it captured."""

    def __init__(self):
        self.computing = self.current = Stream()
        self.streams, self.done = {self.computing}, []
        self.capturing = self.workspace = None
        self.pools, self.workspaces = [], []  # of each captured graph, and of each launch in one

    def as_torch(self):
        def graph():
            made = SimpleNamespace(works=[], generators=[])
            made.register_generator_state = made.generators.append
            made.replay = lambda: self.done.extend(made.works)
            return made

        cuda = SimpleNamespace(
            Stream=Stream,
            CUDAGraph=graph,
            current_stream=lambda device: self.current,
            graph_pool_handle=object,
            stream=self._on,
            graph=self._capture,
        )
        # It is private, and missing from builds without CUDA, but every build declares it.
        declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
        assert "def _cuda_clearCublasWorkspaces()" in declared
        private = SimpleNamespace(_cuda_clearCublasWorkspaces=self._clear_workspace)
        return SimpleNamespace(cuda=cuda, autograd=torch.autograd, _C=private)

    def launch(self, name, random=None):
        if self.current is not self.computing:
            assert not torch.autograd.is_multithreading_enabled(), "a thread with no CUDA context"
        self.workspace = self.workspace or SimpleNamespace(captured=bool(self.capturing))
        if self.capturing:
            assert not random or random in self.capturing.generators, "an unregistered generator"
            assert self.current.launched, "no warm-up on the stream that captures"
            self.capturing.works.append(name)
            self.workspaces.append(self.workspace)
            return
        assert not self.workspace.captured, "eager work in a graph's workspace"
        for other in self.streams - {self.current}:
            assert self.current.awaited.get(other, 0) == other.launched, "a race between streams"
        self.current.launched += 1
        self.done.append(name)

    def destroy_graph(self):
        self.done.append("spoiled a capture" if self.capturing else "destroyed")

    def _clear_workspace(self):
        self.workspace = None

    @contextmanager
    def _on(self, stream):
        self.streams.add(stream)
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextmanager
    def _capture(self, *arguments, **named):
        given = inspect.signature(torch.cuda.graph).bind(*arguments, **named).arguments
        # In the global mode, CUDA calls from the process's other threads would fail meanwhile.
        assert given.get("capture_error_mode") == "thread_local"
        self.pools.append(given.get("pool") or object())
        with self._on(given.get("stream") or Stream()):
            self.capturing = given["cuda_graph"]
            yield
            self.capturing = None
