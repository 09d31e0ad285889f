"""The Deep Feedback Network (Xie et al., IJCAI 2020). `docs/ranking.md` lists our departures."""
# mypy: allow-untyped-calls

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from freshrank.models.features.fields import FIELDS, SEQUENCES
from freshrank.models.nn.tensors import rows_of
from freshrank.models.rankers.attention import (
    ExternalAttention,
    ExternalAttentions,
    SelfAttention,
    SelfAttentions,
)
from freshrank.models.rankers.base import Inputs, Ranker, Spec
from freshrank.models.rankers.inputs import Histories
from freshrank.models.rankers.layers import Layers
from freshrank.models.rankers.passes import ALL, DISLIKED, Pass, plan_passes
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

SUMMARIES = 5  # f_c, f_d, f_u, f_uc and f_ud
# These start each part's inputs at about the size of the dense ones, which sets their speed.
MATCH_GAIN, FM_GAIN, FIELD_GAIN, SUMMARY_GAIN, GATE_GAIN = 12.0, 0.1, 2.0, 0.5, 3.0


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
        # On each summary, and on its match with the target. They begin closed: where the sequences
        # say little, the summaries' random signatures would be only noise to the layers.
        self.gates = nn.Parameter(torch.zeros(2, SUMMARIES))
        self.internal = nn.ModuleList(
            SelfAttention(size, options.heads, spec.history) for _ in range(SEQUENCES)
        )
        self.external = nn.ModuleList(
            ExternalAttention(size, options.attention_units) for _ in (CLICKS, DISLIKES)
        )
        inputs = spec.dense_width + (spec.fields + SUMMARIES) * size + SUMMARIES
        direct = spec.fields + size + SUMMARIES
        self.layers = Layers(spec, inputs, spec.heads + 1, direct, gated=True)
        self._attention_weights = [*self.internal.parameters(), *self.external.parameters()]
        self._kept: tuple[list[bytes], tuple[SelfAttentions, ExternalAttentions]] | None = None

    def forward(self, inputs: Inputs) -> Tensor:
        histories, size = inputs.histories, self.spec.dfn.size
        vectors = self._vectors(histories)
        target = rows_of(vectors, histories.target)
        summaries = histories.ungroup(self._summaries(histories, vectors, histories.group(target)))
        fields, wide = inputs.fields.split([size, 1], 2)
        of_summaries, of_matches = (GATE_GAIN * self.gates).unbind()
        matches = (summaries * target[:, None]).sum(2) * (MATCH_GAIN / size * of_matches)
        summaries = summaries * of_summaries[:, None]
        fields, means = fields.split([FIELDS, SEQUENCES], 1)
        fm = FM_GAIN * pairs(torch.cat([fields, summaries], 1))
        # A longer sequence says more, but its mean is smaller.
        roots = histories.for_each_row(histories.mask.sum(2, keepdim=True).sqrt())
        features = FIELD_GAIN * fields, FIELD_GAIN * roots * means, SUMMARY_GAIN * summaries
        deep = torch.cat([inputs.dense, *(one.flatten(1) for one in features), matches], 1)
        logits: Tensor = self.layers(deep, wide.flatten(1), fm, matches)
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
        histories, (internal, _) = inputs.histories, self._attentions()
        vectors = self._vectors(histories)
        target = histories.group(rows_of(vectors, histories.target))
        behaviours = self._behaviours(histories, vectors, Pass(ALL, None, self.spec.history))
        return histories.ungroup(internal.of_target(target, *behaviours).permute(1, 2, 0, 3))

    def _vectors(self, histories: Histories) -> Tensor:
        """[distinct items, size]. In full precision, as a gradient is summed over many readings."""
        weight = nn.functional.pad(self.behaviour.weight, (0, 1))
        return nn.functional.linear(histories.items, weight).to(weight.dtype)

    def _behaviours(
        self, histories: Histories, vectors: Tensor, part: Pass
    ) -> tuple[Tensor, Tensor]:
        """[sequences, groups, length, size], and their mask."""
        kinds, groups, length = part
        columns = histories.item, histories.age, histories.mask
        item, age, mask = (_among(one[kinds, :, :length], 1, groups) for one in columns)
        placed = rows_of(vectors, item) + self.positions[kinds, None, :length]
        aged = torch.addcmul(placed, age[..., None], self.ageing[kinds, None, None])
        return aged.contiguous(), mask.contiguous()

    def _attentions(self) -> tuple[SelfAttentions, ExternalAttentions]:
        """A worker ranks many lists with the same weights, so it keeps their products."""
        is_plain = self.ageing.is_cpu and not torch.compiler.is_compiling()
        if not (is_plain and torch.is_inference_mode_enabled()):
            return self._multiplied()
        weights = [weight.detach().numpy().tobytes() for weight in self._attention_weights]
        if not self._kept or self._kept[0] != weights:
            self._kept = weights, self._multiplied()
        return self._kept[1]

    def _multiplied(self) -> tuple[SelfAttentions, ExternalAttentions]:
        internal = SelfAttentions.of(cast(list[SelfAttention], list(self.internal)))
        return internal, ExternalAttentions.of(cast(list[ExternalAttention], list(self.external)))

    def _summaries(self, histories: Histories, vectors: Tensor, target: Tensor) -> Tensor:
        """[groups, width, SUMMARIES, size]"""
        (internal, external), lengths = self._attentions(), histories.lengths
        whole = [Pass(ALL, None, self.spec.history)]
        passes = whole if lengths is None else plan_passes(lengths, target.shape[1])
        pooled = target.new_zeros(*target.shape[:2], len(self.external), target.shape[2])
        own = internal.alone(target) if not passes or passes[0].groups is not None else target
        for part in passes:
            behaviours, mask = self._behaviours(histories, vectors, part)
            asking = _among(target, 0, part.groups)
            found = internal.only(part.kinds).attend(asking, behaviours, mask)
            if part.groups is None:
                own = found
            else:
                own[part.kinds].index_copy_(1, part.groups, found)
            if part.kinds != DISLIKED and self.spec.dfn.external_attention:
                asking = _among(own[:UNCLICKS], 1, part.groups).permute(1, 2, 0, 3).contiguous()
                found = external.pool(asking, behaviours[-1], mask[-1]).to(pooled.dtype)
                pooled = found if part.groups is None else pooled.index_copy(0, part.groups, found)
        return torch.cat([own.permute(1, 2, 0, 3), pooled], 2)


def _among(values: Tensor, axis: int, groups: Tensor | None) -> Tensor:
    return values if groups is None else values.index_select(axis, groups)


def pairs(features: Tensor) -> Tensor:
    """The FM component: the sum over all pairs of features of their element-wise product."""
    return (features.sum(1).square() - features.square().sum(1)) / 2
