"""What a prediction may and may not know at the moment of showing. Data is simulated."""

import numpy as np
import polars as pl
import pytest

from freshrank.core.training.trainer import Trainer

START, USERS = 1_767_225_600_000, 200


def test_a_profile_serves_users_of_one_visit_as_well_as_a_context_does(new_learner):
    random = np.random.default_rng(0)
    tastes = random.choice(["jazz", "folk"], USERS)
    users = pl.DataFrame({"user": [f"u{n}" for n in range(USERS)], "taste": tastes})
    items = pl.DataFrame({"item": ["a", "b"], "genre": ["jazz", "folk"]})
    log = users.with_columns(ts=START + 100_000 * pl.int_range(USERS)).join(items, how="cross")
    log = log.with_columns(click=pl.col("taste") == pl.col("genre")).drop("genre")
    by_context = new_learner().learn(log, items=items, context=["taste"]).click.auc
    by_profile = new_learner().learn(log.drop("taste"), items=items, users=users).click.auc
    assert by_context > 0.95
    assert by_profile == pytest.approx(by_context, abs=0.01)


@pytest.mark.parametrize("messages", [["abc"], ["a", "b", "c"]])
def test_a_click_in_the_second_of_a_slate_changes_no_prediction_for_it(
    new_learner, monkeypatch, messages
):
    def predicted(last_clicked):
        learner, clicked = new_learner(model="wide-deep"), [*"abcaabacab" * 4, last_clicked]
        for number, item in enumerate(clicked):
            ts = START + 100_000 * number
            for items in messages:
                learner.impression("ann", list(items), ts=ts)
            if item:
                learner.click("ann", item, ts=ts)
        made.clear()
        learner.advance(ts)
        return np.concatenate([one.scores.predicted for one in made])[-3:].tolist()

    made, learn = [], Trainer.learn
    monkeypatch.setattr(Trainer, "learn", lambda *given: made.append(learn(*given)) or made[-1])
    assert predicted("a") == predicted("b") == predicted(None)
