import numpy as np
import pytest

from freshrank import Learner
from freshrank.core.serving.attribution import Scoring, attribute
from freshrank.core.serving.input_parts import MAX_FIELDS, Part
from freshrank.models.base import Scores
from freshrank.schema.heads import BUILT_IN

SMALL = {"learned_retrieval": False, "max_items": 4096, "wide": {"rows": 1 << 18}}
SMALL |= {"deep": {"counter_rows": 1 << 16, "embedding_rows": 1 << 12}}
TOPICS = ["jazz", "rock", "spam"]


def test_parts_match_a_hand_worked_case():
    def predict(inputs):
        # The item's odds are 2 times the typical one's with a, 3 times with b, and 9 with both.
        gap = {"": 1, "a": 2, "b": 3, "ab": 9}[inputs]
        odds = np.array([gap, 1]) * (1 if inputs == "ab" else 0.01)
        chances = odds / (1 + odds)
        return Scores(np.column_stack([chances, [0.01, 0.01]]), chances)

    parts = [Part.called(x, "", lambda inputs, x=x: inputs.replace(x, "")) for x in "ab"]
    typical, (reasons,) = attribute(Scoring(predict, BUILT_IN, {}, 1), "ab", 1, [parts])
    assert typical == pytest.approx(1 / 2)
    assert [(one.name, one.part, one.mostly) for one in reasons] == [
        ("b", pytest.approx((3 / 4 - 1 / 2 + 9 / 10 - 2 / 3) / 2), "click"),
        ("a", pytest.approx((2 / 3 - 1 / 2 + 9 / 10 - 3 / 4) / 2), "click"),
    ]


@pytest.fixture(scope="module", params=["ftrl", "dfn"])
def learner(request):
    """Even users like jazz and odd ones rock. All like item 0, and dislike spam."""
    rng = np.random.default_rng(0)
    kinds = {"feedback": {"watch_ms": {"value": True}}}
    surfaces = {"long": {"objective": {"watch_ms": 0.001, "dislike": -10}}}
    with Learner(model=request.param, surfaces=surfaces, **kinds, **SMALL) as learner:
        for item in range(60):
            learner.item(item, {"topic": TOPICS[item % 3], "colour": f"c{item % 2}"})
        for step in range(1200):
            user, items, ts = rng.integers(20), rng.choice(60, 6, False), 60_000 * step
            learner.impression(user, items, ts=ts)
            for item in items:
                if rng.random() < (0.9 if item == 0 else 0.5 if item % 3 == user % 2 else 0.03):
                    learner.click(user, item, ts=ts + 1000)
                    learner.action(user, item, "watch_ms", value=5000, ts=ts + 2000)
                elif item % 3 == 2 and rng.random() < 0.4:
                    learner.dislike(user, item, ts=ts + 1000)
        for topic in TOPICS:
            learner.item(f"new-{topic}", {"topic": topic, "colour": "c0"})
        learner.advance(ts + 3_600_000)
        yield learner


def why(learner, user, item, **options):
    (entry,) = learner.rank(user, [item], explain=True, **options).items
    return entry.explanation.reasons


@pytest.mark.parametrize("surface", ["default", "long"])
@pytest.mark.parametrize("user", [3, "stranger"])
def test_the_parts_add_up_to_the_score(learner, user, surface):
    entries = learner.recommend(user, surface=surface, explain=True).items
    assert len(entries) == 20
    for entry in entries:
        parts = [one.part for one in entry.explanation.reasons]
        assert entry.explanation.typical + sum(parts) == pytest.approx(entry.score, abs=1e-4)
        assert parts == sorted(parts, key=abs, reverse=True)


def test_the_first_reason_is_the_one_that_the_world_has(learner):
    personal = {"This user's taste", "Recent clicks"}
    for user, sign in (2, 1), (3, -1):
        reasons = why(learner, user, "new-jazz")
        assert sign * sum(one.part for one in reasons if one.name in personal) > 0.01
    first = why(learner, "stranger", 0)[0]
    assert (first.name, first.part > 0) == ("The item's own record", True)
    first = why(learner, "stranger", "new-spam", surface="long")[0]
    assert (first.name, first.part < 0, first.mostly) == ("item.topic=spam", True, "dislike")


def test_many_attributes_words_and_missing_values_are_named():
    with Learner(model="ftrl", attributes={"title": "text"}, **SMALL) as learner:
        for n in range(2):
            many = {f"a{at}": n for at in range(MAX_FIELDS + 3)}
            learner.item(n, {"tags": [f"t{n}{at}" for at in range(5)], "title": f"w{n}", **many})
        for step in range(50):
            learner.impression(step, [0, 1], ts=60_000 * step)
            learner.click(step, 0, ts=60_000 * step + 1)
        learner.advance(60_000 * 60)
        names = {one.name for one in why(learner, "ann", 0)}
        assert names >= {"Other attributes", "Words and vectors", "item.a0=0"}
        assert [name for name in names if name.count("item.tags=") == 3 and name.endswith("…")]
        assert "no item.tags" in {one.name for one in why(learner, "ann", "unlisted")}
