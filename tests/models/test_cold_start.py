"""Short versions of benchmarks/cold_start.py, and how vectors are encoded. Data is simulated."""

import numpy as np
import pytest

from freshrank.models.content.space import Space
from tests import cold_worlds
from tests.cold_worlds import WORLDS, embedded, gain

SMALL = {"learned_retrieval": False, "wide": {"rows": 1 << 18}, "deep": {"counter_rows": 1 << 19}}


@pytest.mark.parametrize(
    ("name", "rows", "model", "least"),
    [
        ("profile", 6000, "dfn", 0.85),
        ("profile", 12_000, "ftrl", 0.85),
        ("equal_values", 1200, "ftrl", 0.85),
        ("title_quality", 10_000, "wide-deep", 0.7),
        ("title_taste", 6000, "ftrl", 0.8),
        ("embedding_quality", 4000, "wide-deep", 0.7),
        ("embedding_taste", 5000, "wide-deep", 0.7),
        ("user_embedding", 6000, "wide-deep", 0.5),
        ("two_towers", 2000, "ftrl", 0.85),
    ],
)
def test_content_tells_what_new_users_and_items_get(name, rows, model, least, monkeypatch):
    monkeypatch.setattr(cold_worlds, "REGULARS", 10)
    world = WORLDS[name][0](np.random.default_rng(0), rows)
    assert gain(world, model=model, **SMALL) >= least


def walk(space, vectors, first_key=1):
    keys = first_key + np.arange(len(vectors))
    return space.walk(vectors, np.full(len(vectors), vectors.shape[1]), keys)


@pytest.fixture(scope="module")
def vectors():
    rng = np.random.default_rng(0)
    return embedded(rng, rng.normal(size=(1500, 4)), 64)


def test_a_vectors_code_does_not_depend_on_how_rows_are_cut_into_calls(vectors):
    whole, space = walk(Space("emb"), vectors), Space("emb")
    parts = [walk(space, vectors[at : at + 7], 1 + at) for at in range(0, len(vectors), 7)]
    for ours, theirs in zip(zip(*parts, strict=True), whole, strict=True):
        np.testing.assert_allclose(np.concatenate(ours), theirs, atol=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e12, 1e15)])
def test_codes_are_centred_and_of_length_one_at_any_scale_despite_an_absurd_vector(
    vectors, scale, shift
):
    moved = vectors * np.float32(scale) + np.float32(shift)
    moved[[2, 700]] = 1e30
    white, topics, *_ = walk(Space("emb"), moved)
    for codes in (white, topics):
        assert np.isfinite(codes).all()
        assert np.linalg.norm(codes[1000:].mean(0)) < 0.15
        assert np.square(codes[1000:]).sum(1).mean() == pytest.approx(1, abs=0.2)


def test_a_space_takes_another_length_only_once_most_vectors_have_it(vectors, caplog):
    space = Space("item.emb")
    before = walk(space, vectors[:100])
    shorter = walk(space, vectors[100:400, :32], 101)
    assert "item.emb has 64 numbers in some rows and 32 in others" in caplog.text
    assert not shorter.white[:99].any()
    assert shorter.white[110:].any(1).all()
    assert shorter.era[-1] != before.era[-1]
