"""A team's own ranker, which goes wrong when a test says so."""

import torch

from freshrank import Ranker

NAME = "tests.faulty_ranker:Faulty"


class Faulty(Ranker):
    fault = None  # or "raises", or "nan"

    def __init__(self, spec):
        super().__init__(spec)
        self.layer = torch.nn.Linear(spec.dense_width, spec.heads)

    def forward(self, inputs):
        if self.fault == "raises":
            raise RuntimeError("out of order")
        return self.layer(inputs.dense) * (torch.nan if self.fault == "nan" else 1)
