import math

import pytest
import torch

from freshrank.models.rankers.attention import ExternalAttention, SelfAttention

SIZE, HEADS, LENGTH = 6, 2, 5
SIZES = [0, 1, 3, LENGTH]


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    return module


def sequences():
    history = torch.randn(len(SIZES), LENGTH, SIZE, dtype=torch.float64)
    return history, torch.arange(LENGTH) < torch.tensor(SIZES)[:, None]


def targets(count):
    return torch.randn(count, SIZE, dtype=torch.float64)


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


@pytest.fixture(params=["internal", "external"])
def block_and_reference(request):
    if request.param == "internal":
        return randomised(SelfAttention(SIZE, HEADS, LENGTH)), naive_internal
    return randomised(ExternalAttention(SIZE, 7)), naive_external


def test_a_padded_batch_matches_the_formula_on_each_bare_sequence(block_and_reference):
    block, naive = block_and_reference
    (history, present), target = sequences(), targets(len(SIZES))
    expected = [naive(block, target[i], history[i, :size]) for i, size in enumerate(SIZES)]
    torch.testing.assert_close(block(target, history, present), torch.stack(expected))


def test_no_candidates_have_no_weights():
    history, present = sequences()
    block = randomised(SelfAttention(SIZE, HEADS, LENGTH))
    assert block.of_target(targets(0), history[:0], present[:0]).shape == (0, LENGTH)


def test_self_attention_by_hand():
    block = SelfAttention(1, 1, 1)
    with torch.no_grad():
        block.project.weight[:], block.join.weight[:], block.recency[:] = 1, 3, 0
    # The rows are 0 and 1. The first attends evenly, giving 1/2; the second gives e / (1 + e).
    pooled = block(torch.zeros(1, 1), torch.ones(1, 1, 1), torch.tensor([[True]]))
    assert pooled.item() == pytest.approx(3 * (0.5 + 0.731059) / 2)
