import math

import numpy as np
import pytest
import torch

from freshrank.models.rankers.attention import (
    ExternalAttention,
    ExternalAttentions,
    SelfAttention,
    SelfAttentions,
)
from freshrank.models.rankers.passes import ALL, DISLIKED, plan_passes

SIZE, HEADS, LENGTH = 6, 2, 5
SIZES = [0, 1, 3, LENGTH]
either_layout = pytest.mark.parametrize("width", [1, 3, LENGTH + 1])


def randomised(kind, *sizes, std=0.7):
    torch.manual_seed(0)
    modules = [kind(*sizes).double() for _ in range(2)]
    for parameter in torch.nn.ModuleList(modules).parameters():
        torch.nn.init.normal_(parameter, std=std)
    return modules


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def mask_of(sizes):
    return torch.arange(LENGTH) < torch.tensor(sizes)[..., None]


def naive_internal(block, target, behaviours):
    rows, heads = torch.vstack([target, behaviours]), []
    w_q, w_k, w_v = block.project.weight.view(3, HEADS, -1, SIZE)
    for h in range(HEADS):
        q, k, v = rows @ w_q[h].T, rows @ w_k[h].T, rows @ w_v[h].T
        scores = q @ k.T / math.sqrt(SIZE) + block.recency[h, 0, : len(rows)]
        heads.append(scores.softmax(1) @ v)
    return (torch.hstack(heads) @ block.join.weight.T).mean(0)


def naive_external(block, a, unclicks):
    if not len(unclicks):
        return torch.zeros_like(a)
    hidden = [block.hidden(torch.cat([a, b, a - b, a * b])).relu() for b in unclicks]
    scores = block.output(torch.stack(hidden))[:, 0] / math.sqrt(SIZE)
    return scores.softmax(0) @ unclicks


def assert_same_with_gradients(found, expected, modules, *inputs):
    expected, direction = torch.stack(expected).view_as(found), torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    leaves = [*torch.nn.ModuleList(modules).parameters(), *inputs]
    gradients = (torch.autograd.grad(one, leaves, direction) for one in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-5)


@either_layout
@pytest.mark.parametrize("std", [0.7, 8], ids=["usual scores", "scores that would overflow"])
def test_shared_self_attention_is_the_formula_on_each_target_and_bare_sequence(std, width):
    modules, sizes = randomised(SelfAttention, SIZE, HEADS, LENGTH, std=std), [SIZES, SIZES[::-1]]
    history, target = normal(2, len(SIZES), LENGTH, SIZE), normal(len(SIZES), width, SIZE)
    expected = [
        naive_internal(
            modules[kind], target[group, row], history[kind, group, : sizes[kind][group]]
        )
        for kind, group, row in np.ndindex(2, len(SIZES), width)
    ]
    together = SelfAttentions.of(modules)
    torch.testing.assert_close(together.alone(target)[0, 0], torch.stack(expected[:width]))
    found = together.attend(target, history, mask_of(sizes))
    assert_same_with_gradients(found, expected, modules, history, target)


@either_layout
def test_external_attention_is_the_formula_on_each_summary_and_bare_sequence(width):
    modules = randomised(ExternalAttention, SIZE, 7)
    unclicks, summaries = normal(len(SIZES), LENGTH, SIZE), normal(len(SIZES), width, 2, SIZE)
    expected = [
        naive_external(modules[kind], summaries[group, row, kind], unclicks[group, : SIZES[group]])
        for group, row, kind in np.ndindex(len(SIZES), width, 2)
    ]
    found = ExternalAttentions.of(modules).pool(summaries, unclicks, mask_of(SIZES))
    assert_same_with_gradients(found, expected, modules, unclicks, summaries)


def test_self_attention_by_hand():
    block = SelfAttention(1, 1, 1)
    with torch.no_grad():
        block.project.weight[:], block.join.weight[:], block.recency[:] = 1, 3, 0
    # The rows are 0 and 1. The first attends evenly, giving 1/2; the second gives e / (1 + e).
    given = torch.zeros(1, 1, 1), torch.ones(1, 1, 1, 1), torch.tensor([[[True]]])
    assert SelfAttentions.of([block]).attend(*given).item() == pytest.approx(3 * 1.231059 / 2)


def test_passes_cover_each_sequence_once_and_spare_most_of_the_padding():
    lengths = np.minimum(np.random.default_rng(0).pareto(1, (3, 2000)), 20).astype(int)
    passes, covered = plan_passes(lengths), np.zeros_like(lengths)
    for kinds, groups, length in passes:
        assert not covered[kinds, groups].any()
        covered[kinds, groups] = length
    assert (covered >= lengths).all()
    assert covered.sum() < 0.3 * 20 * lengths.size
    is_disliked = [one.kinds == DISLIKED for one in passes]
    assert is_disliked == sorted(is_disliked, reverse=True)
    assert plan_passes(lengths[:, :3]) == [(ALL, None, lengths[:, :3].max())]
    assert len(plan_passes(lengths, width=100)) > len(passes)
