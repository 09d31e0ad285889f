"""CUDA graphs without a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from freshrank.kernels import tables
from freshrank.models.engines import graphs


class Operations(TorchDispatchMode):
    """Notes each of torch's operations, with its arguments and its result."""

    def __init__(self):
        super().__init__()
        self.noted = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **named or {})
        self.noted.append((operation, arguments, named or {}, result))
        return result

    def replay(self):
        """As a CUDA graph does: on the same memory, with every Python value as it was."""
        with torch.no_grad():
            for operation, arguments, named, result in self.noted:
                if not operation.is_view and operation != torch.ops.aten._unsafe_view.default:
                    again = operation(*arguments, **named)
                    for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                        if old is not None:  # an operation in place may return nothing
                            old.data.copy_(new)

    def devices(self):
        """Of every tensor but the single numbers, which a kernel takes by value."""
        leaves = tree_leaves(self.noted)
        return {leaf.device.type for leaf in leaves if torch.is_tensor(leaf) and leaf.dim()}


def simulate_graphs(monkeypatch, state):
    """`state` is the tables that the graphs change. Returns a list that grows at each capture."""
    captures = []

    def capture(device, warm_up, *works, random=None, stream=None):
        warm_up()
        before = [table.values.clone() for table in tensors]
        captures.append([])
        for work in works:
            with Operations() as graph:
                work()
            captures[-1].append(graph.replay)
        for table, values in zip(tensors, before, strict=True):
            table.values.copy_(values)  # a real capture runs nothing
        return captures[-1]

    tensors = [table for table in state.values() if not isinstance(table, tables.ArrayTable)]
    monkeypatch.setattr(graphs, "capture", capture)
    return captures
