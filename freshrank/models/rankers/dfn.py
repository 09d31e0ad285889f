"""The Deep Feedback Network (Xie et al., IJCAI 2020). `docs/ranking.md` lists our departures."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from freshrank.models.features.fields import SEQUENCES
from freshrank.models.nn.tensors import rows_of
from freshrank.models.rankers.attention import (
    ExternalAttention,
    SelfAttention,
    SelfAttentions,
    pool_unclicks,
)
from freshrank.models.rankers.base import Inputs, Ranker, Spec
from freshrank.models.rankers.inputs import Histories
from freshrank.models.rankers.layers import Layers
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

SUMMARIES = 5  # f_c, f_d, f_u, f_uc and f_ud
# These start each part's inputs at about the size of the dense ones, which sets their speed.
MATCH_GAIN, FM_GAIN, FEATURE_GAIN = 12.0, 0.1, 0.5

_ALL, _LONG, _SHORT = slice(None), slice(CLICKS, None, UNCLICKS), slice(DISLIKES, DISLIKES + 1)
_WORTH_A_PASS = 1000  # places of padding cost about as much as launching another pass


class Dfn(Ranker):
    """Attention over the click, dislike and unclick sequences, then wide, FM and deep parts."""

    same_in_training = True
    has_score_logit = True

    @classmethod
    def adjust(cls, spec: Spec) -> Spec:
        """An embedding's last number is its weight in the wide component."""
        read = spec.dfn.clicks, spec.dfn.dislikes, spec.dfn.unclicks
        return replace(spec, embedding_size=spec.dfn.size + 1, read=read)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        options, size = spec.dfn, spec.dfn.size
        self.behaviour = nn.Linear(size, size, bias=False)
        nn.init.eye_(self.behaviour.weight)
        self.positions = nn.Parameter(torch.zeros(SEQUENCES, spec.history, size))
        self.ageing = nn.Parameter(torch.zeros(SEQUENCES, size))
        self.internal = nn.ModuleList(
            SelfAttention(size, options.heads, spec.history) for _ in range(SEQUENCES)
        )
        self.external = nn.ModuleList(
            ExternalAttention(size, options.attention_units) for _ in (CLICKS, DISLIKES)
        )
        inputs = spec.dense_width + (spec.fields + SUMMARIES) * size + SUMMARIES
        self.layers = Layers(spec, inputs, spec.heads + 1, direct=spec.fields + size + SUMMARIES)

    def forward(self, inputs: Inputs) -> Tensor:
        histories, size = inputs.histories, self.spec.dfn.size
        vectors = self._vectors(histories)
        target = rows_of(vectors, histories.target)
        summaries = histories.ungroup(self._summaries(histories, vectors, histories.group(target)))
        fields, wide = inputs.fields.split([size, 1], 2)
        features = torch.cat([fields, summaries], 1)
        matches = (summaries * target[:, None]).sum(2) * (MATCH_GAIN / size)
        deep = torch.cat([inputs.dense, FEATURE_GAIN * features.flatten(1), matches], 1)
        logits: Tensor = self.layers(deep, wide.flatten(1), FM_GAIN * pairs(features), matches)
        return logits

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The heads' log-loss, and the paper's three-term loss for the logit of `score`."""
        weight, chances = self.spec.dislike_weight, logits.detach().clamp(-15, 15).sigmoid()
        p_click, p_dislike = chances[:, CLICK_HEAD], chances[:, DISLIKE_HEAD]
        odds = p_click / (1 - p_click + weight * p_dislike / (1 - p_dislike))  # as in `Scores`
        clicked, disliked = labels[:, CLICK_HEAD], labels[:, DISLIKE_HEAD]
        weights = 1 + (weight - 1) * disliked
        of_score = nn.functional.binary_cross_entropy_with_logits(
            logits[:, -1] + odds.log(),
            clicked * (1 - disliked) / weights,
            weights
            / weight,  # so that no row weighs more than in the heads, whose layers it shares
            reduction="none",
        )
        return torch.column_stack([super().loss(logits, labels), of_score])

    def attention(self, inputs: Inputs) -> Tensor:
        histories = inputs.histories
        vectors = self._vectors(histories)
        target = histories.group(rows_of(vectors, histories.target))
        behaviours = self._behaviours(histories, vectors, _ALL, self.spec.history)
        weights = self._attentions(_ALL).of_target(target, *behaviours)
        return histories.ungroup(weights.permute(1, 2, 0, 3))

    def _vectors(self, histories: Histories) -> Tensor:
        """[distinct items, size]. In full precision, as a gradient is summed over many places."""
        weight = nn.functional.pad(self.behaviour.weight, (0, 1))
        return nn.functional.linear(histories.items, weight).to(weight.dtype)

    def _behaviours(
        self, histories: Histories, vectors: Tensor, kinds: slice, length: int
    ) -> tuple[Tensor, Tensor]:
        """Of those sequences, [sequences, groups, length, size], and their mask."""
        part = kinds, _ALL, slice(length)
        placed = rows_of(vectors, histories.item[part]) + self.positions[kinds, None, :length]
        ages, ageing = histories.age[part].reshape(len(placed), -1, 1), self.ageing[kinds, None]
        aged = torch.addcmul(placed.flatten(1, 2), ages, ageing)
        return aged.view_as(placed), histories.mask[part].contiguous()

    def _attentions(self, kinds: slice) -> SelfAttentions:
        return SelfAttentions(cast(list[SelfAttention], list(self.internal))[kinds])

    def _summaries(self, histories: Histories, vectors: Tensor, target: Tensor) -> Tensor:
        """[groups, width, SUMMARIES, size]. Dislikes are rare, so they may get a shorter pass."""
        longest, summaries = histories.longest, [target] * SEQUENCES
        spared = (max(longest) - longest[DISLIKES]) * len(target)
        for kinds in [_SHORT, _LONG] if spared > _WORTH_A_PASS else [_ALL]:
            behaviours, mask = self._behaviours(histories, vectors, kinds, max(1, *longest[kinds]))
            summaries[kinds] = self._attentions(kinds)(target, behaviours, mask).unbind()
        if self.spec.dfn.external_attention:
            modules = cast(list[ExternalAttention], list(self.external))
            asking = torch.stack(summaries[:UNCLICKS], 2)
            pooled = pool_unclicks(modules, asking, behaviours[-1], mask[-1]).to(target.dtype)
        else:
            pooled = target.new_zeros(*target.shape[:2], len(self.external), target.shape[2])
        return torch.cat([torch.stack(summaries, 2), pooled], 2)


def pairs(features: Tensor) -> Tensor:
    """The FM component: the sum over all pairs of features of their element-wise product."""
    return (features.sum(1).square() - features.square().sum(1)) / 2
