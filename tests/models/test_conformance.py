"""The public conformance suite: the built-in rankers pass it, and faulty ones do not."""

from typing import get_args

import pytest
import torch

from freshrank import Ranker
from freshrank.config.models import ModelName
from freshrank.testing import CHECKS, Subject, check_ranker


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("model", get_args(ModelName))
def test_a_built_in_ranker_passes(model, check):
    CHECKS[check](Subject(model))


class Plain(Ranker):
    def __init__(self, spec):
        super().__init__(spec)
        self.output = torch.nn.Linear(spec.dense_width, spec.heads)
        self.register_buffer("passes", torch.tensor(0))
        self.shift = 0.0
        torch.nn.init.zeros_(self.output.weight)

    def forward(self, inputs):
        return self.output(inputs.dense)


class Counting(Plain):
    def forward(self, inputs):
        self.passes += 1
        return super().forward(inputs)


class Forgetful(Plain):
    def forward(self, inputs):
        self.shift += 0.01 * self.training
        return super().forward(inputs) + self.shift


class Peeking(Plain):
    def forward(self, inputs):
        return self.output(inputs.dense - inputs.dense.mean(0))


class Detached(Plain):
    def forward(self, inputs):
        return super().forward(inputs).detach()


class Spread(Plain):
    def forward(self, inputs):
        return super().forward(inputs) / (1 + inputs.dense.std(0).mean() if self.training else 1)


class Biased(Plain):
    def loss(self, logits, labels):
        return super().loss(logits - 50, labels)

    def forward(self, inputs):
        return 100 * super().forward(inputs)


class Competing(Plain):
    def forward(self, inputs):
        return super().forward(inputs).log_softmax(1)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("ranker", "check"),
    [
        (Counting, "predicting_changes_nothing"),
        (Forgetful, "a_worker_serves_the_trainers_function"),
        (Forgetful, "a_restored_model_predicts_and_trains_on_identically"),
        (Peeking, "a_prediction_ignores_later_rows"),
        (Peeking, "a_score_does_not_depend_on_the_rows_beside_it"),
        (Peeking, "predictions_do_not_depend_on_how_the_stream_is_cut"),
        (Detached, "gradients_reach_the_network"),
        (Spread, "a_minibatch_may_have_one_row_or_none"),
        (Biased, "every_head_learns_which_items_get_its_feedback"),
        (Competing, "a_kind_of_feedback_can_come_and_go"),
    ],
)
def test_a_check_finds_its_fault(ranker, check):
    CHECKS[check](Subject(Plain))
    with pytest.raises(AssertionError):
        CHECKS[check](Subject(ranker))


def test_the_error_names_each_failed_check_with_advice(monkeypatch):
    for name in list(CHECKS)[3:]:
        monkeypatch.delitem(CHECKS, name)
    expected = (
        r"(?s)Counting failed 1 of 3 .*predicting_changes_nothing: .*network.buffers.*self.tr"
    )
    with pytest.raises(AssertionError, match=expected):
        check_ranker(Counting)
    with pytest.raises(AssertionError, match=r"cannot be built: .*not a subclass"):
        check_ranker(torch.nn.Linear)
