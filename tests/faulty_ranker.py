"""A team's own ranker, which goes wrong when a test says so."""

import torch

from freshrank import Ranker

NAME = "tests.faulty_ranker:Faulty"


def scribble(part):
    if isinstance(part, torch.Tensor):
        part.data.zero_()
    elif isinstance(part, tuple):
        for one in part:
            scribble(one)


class Faulty(Ranker):
    fault = None  # or "raises", "exits", "nan" or "scribbles"

    def __init__(self, spec):
        super().__init__(spec)
        self.layer = torch.nn.Linear(spec.dense_width, spec.heads)

    def forward(self, inputs):
        if self.fault == "raises":
            raise RuntimeError("out of order")
        if self.fault == "exits":
            raise SystemExit(2)
        if self.fault == "scribbles":
            scribble(inputs)
        return self.layer(inputs.dense) * (torch.nan if self.fault == "nan" else 1)
