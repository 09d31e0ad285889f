"""The class that every neural ranker extends, built in or not."""

from typing import ClassVar

from torch import Tensor, nn

from freshrank.models.rankers.inputs import Inputs as Inputs
from freshrank.models.rankers.inputs import Spec as Spec


class Ranker(nn.Module):
    """A torch network that gives each row one logit for each kind of feedback.

    Its logits are added to those of the linear models, so it need only learn what they miss. Name
    a subclass in the settings, as `model = "my_package.rankers:Mine"`; docs/extending.md has more.

    >>> import freshrank, torch
    >>> class Mine(freshrank.Ranker):
    ...     def __init__(self, spec):
    ...         super().__init__(spec)
    ...         self.output = torch.nn.Linear(spec.dense_width, spec.heads)
    ...     def forward(self, inputs):
    ...         return self.output(inputs.dense)
    >>> with freshrank.Learner(model=Mine, learned_retrieval=False) as learner:
    ...     len(learner.rank("ann", ["a", "b"]).items)
    2
    """

    same_in_training: ClassVar[bool] = False
    """A promise that `forward` does the same in both modes and changes no buffer, which lets one
    pass both predict and train. A subclass must make it anew."""
    capturable: ClassVar[bool] = True
    """False keeps it out of CUDA graphs, whose replays run none of its Python."""
    has_score_logit: ClassVar[bool] = False
    """Whether one more logit follows the heads', to correct the odds of `score`. Only an
    overridden `loss` trains it."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.same_in_training = vars(cls).get("same_in_training", False)

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    @classmethod
    def adjust(cls, spec: Spec) -> Spec:
        """The spec to be built with. It may replace `embedding_size`, `pooled` and `read`."""
        return spec

    def forward(self, inputs: Inputs) -> Tensor:
        """Logits, [rows, spec.heads]. In eval mode, a row's must not depend on the other rows."""
        raise NotImplementedError("a Ranker must define forward(self, inputs)")

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The log-loss of each row and head. An override may return any shape, which is summed.

        `logits` are those of `forward` plus the linear models'. `labels` is [rows, spec.heads],
        from 0 to 1: a number is scaled to that range, and a label not yet known is its chance.
        """
        of_heads = logits[:, :-1] if self.has_score_logit else logits
        return nn.functional.binary_cross_entropy_with_logits(of_heads, labels, reduction="none")

    def attention(self, inputs: Inputs) -> Tensor | None:
        """For explanations: each item's share of its sequence, [rows, 3, history], if any."""
        return None
