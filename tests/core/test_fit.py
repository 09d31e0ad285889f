import itertools

import msgspec
import numpy as np
import polars as pl
import pytest

from freshrank import Learner
from freshrank.core.fit.findings import Coverage, gist
from freshrank.core.fit.lookalikes import lookalikes
from freshrank.core.fit.meter import RecentValues
from freshrank.messages import Candidate, Impression
from freshrank.schema.declared import UNDECLARED, Declared

START_MS = 1_767_225_600_000
GENRES = "Action", "Comedy", "Drama", "War", "Crime", "Horror"
MIXES = [*itertools.combinations(GENRES, 1), *itertools.combinations(GENRES, 2)]
NAMES = list(itertools.product(("Kim", "Ann", "Lee", "Jo"), ("Lee", "Park", "Smith", "Van Dam")))
NUMBERS = np.random.default_rng(0).normal(size=(20, 8)).round(3)
SHAPES = {
    "list": [
        [f"['a', 't{n}']" for n in range(9)],
        ['["a"]', '["b","c"]'],
        ["{red,blue}", "{red}"],
        ["[3, 14, 15]", "[9, 2, 6]"],
        ["a,b,c"],
        ["a|b", "c"],
        ["20,67,3", "39", "12,65", "7"],
        [f"{'ab'[n % 2]} t{n}" for n in range(40)],
        [", ".join(mix) for mix in MIXES],
        [" ".join(mix) for mix in MIXES],
        ["/".join(mix) for mix in MIXES],
        [" ".join(f"#{genre}" for genre in mix) for mix in MIXES],
    ],
    "vector": [
        NUMBERS.tolist(),
        NUMBERS.astype(str).tolist(),
        [str(row) for row in NUMBERS],
        [str(row.tolist()) for row in NUMBERS],
        [" ".join(map(str, row)) for row in NUMBERS],
    ],
    "sentence": [
        [f"Ten ways to cook dish {n}" for n in range(20)],
        ["The council met on Monday, and voted to close the bridge."] * 3,
        [f"今日は東京で大きな祭りが開かれました{n}" for n in range(20)],
    ],
    "number": [["0.5", "1.25", "3"]],
    "object": [['{"brand": "a", "size": 3}'], ["[{'id': 16, 'name': 'Animation'}]"]],
    "spelling": [["toys", "books", one] for one in ("Books", "books.", "\uff42ooks")],
    None: [
        [" ".join(name) for name in NAMES],
        [" ".join(name).lower() for name in NAMES],
        [f"{last}, {first}" for first, last in NAMES],
        ["Paris, France", "Austin, TX, USA", "Lyon, France", "Singapore"],
        ["[1,10)", "[10,50)", "(0, 10]", "[0,5]", "500+", "0"],
        ["[100,1k)", "[1k,5k)", "[1w,10w)", "(-inf, 0]"],
        ["1,234", "$12,000", "3,5", "52.52, 13.40"],
        [f"2026-01-{n} 10:00:00" for n in range(10, 30)],
        ["1.2.3", "1.2.4", "10.0.0.1"],
        ["10001", "02134"],
        ["Home", "Toys", "Home/Tools", "Home/Garden", "Toys/Cars", "Home/Tools/Saws"],
        ["Europe/Paris", "America/New_York", "image/png", "N/A", "/home/feed", "/feed/home"],
        [f"{n:02}/{13 - n:02}/2026" for n in range(1, 13)],
        ["aB3", "Ab3", "m", "M"],
        ["caf\xe9 noir", "cafe\u0301\xa0noir"],
        [f"author a{n}" for n in range(20)],
        ["SW1A 1AA", "M1 1AE", "B33 8TH", "CR2 6XH", "DN55 1PT"],
        ["https://example.com/a,b", "https://example.com/c;d"],
        ["Home and Garden Tools", "Health and Personal Care"] * 20,
        ["Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Safari/537.36"],
        [list(mix) for mix in MIXES],
        [[1, 2, 3], [4, 5, 6]],
        [[52.5, 13.4], [48.8, 2.3]],
    ],
}


@pytest.mark.parametrize(("shape", "values"), [(s, one) for s in SHAPES for one in SHAPES[s]])
def test_a_field_is_judged_by_its_values(shape, values):
    records = [{"field": value} for value in values]
    assert [one.shape for one in lookalikes("item", records, UNDECLARED)] == [shape] * bool(shape)
    assert not lookalikes("item", records, Declared(texts=frozenset({"field"})))


@pytest.mark.parametrize(
    ("value", "is_misread"),
    [(one, True) for one in ("01/11/2025", "1 Nov 2025", "2025/11/01", 45962, 1995)]
    + [(one, False) for one in ("2025-11-01", "1767225600.5", START_MS, True, 1, "draft")],
)
def test_an_items_published_must_be_a_time_if_it_is_meant_as_one(value, is_misread):
    found = lookalikes("item", [{"Published": value}], UNDECLARED)
    assert [(one.shape, one.example) for one in found] == [("time", str(value))] * is_misread


def test_a_partial_table_is_a_misfit_only_if_an_id_is_in_it_under_another_spelling():
    most = Coverage(100, 80, missing="101")
    assert not list(most.beside(["7", "8"]).misfits("item"))
    (found,) = most.beside(["7", "101.0"]).misfits("item")
    assert found.startswith(
        "Only 80.0% of the shown items have attributes: '101' has none, and '101.0'"
    )
    (other,) = Coverage(9, 1, True, "a", "b").misfits("item")
    assert gist(found) == gist(other)


@pytest.fixture
def learner():
    with Learner(model="ftrl", learned_retrieval=False, window="10s", horizon="1m") as opened:
        yield opened


def test_live_traffic_is_judged_once_there_is_enough_and_until_it_is_mended(learner):
    seconds = itertools.count()

    def status_after(visits, clicked, context):
        for n in itertools.islice(seconds, visits):
            learner.impression(f"u{n % 50}", [n % 20], ts=START_MS + 1000 * n, context=context)
            learner.click(f"u{n % 50}", clicked.format(n % 20), ts=START_MS + 1000 * n + 500)
        learner.advance()
        return learner.status()

    for n in range(20):
        learner.item(f"{n:03}x", {"tags": f"a,t{n}"})
    learner.user("somebody", {"age": 30})
    early = status_after(3, "{}.0", {"page": "home"})
    assert early.items_with_attributes == 0
    assert [text[:28] for text in early.misfits] == ["The items' attribute 'tags' "]

    items, users, feedback, *fields = status_after(300, "{}.0", {"seen": "['x', 'y']"}).misfits
    assert items.startswith("Only 0.0% of the shown items") and "'019x' has" in items
    assert users.startswith("Only 0.0% of the users have attributes. ")
    assert feedback.startswith("Only 0.0% of the feedback") and "write item ids alike" in feedback
    assert "context field 'seen' holds what look like lists, but" in fields[0] + fields[1]

    for n in range(50):
        learner.user(f"u{n}", {"age": n})
    for n in range(20):
        learner.item(n, {"tags": ["a", f"t{n}"]})
        learner.remove_item(f"{n:03}x")
    for _ in range(6):
        mended = status_after(500, "{}", None)
    assert mended.misfits == []
    assert min(mended.items_with_attributes, mended.users_with_attributes, mended.join_rate) > 0.9


def test_reused_ids_and_words_for_no_id_are_reported_until_mended(learner):
    def misfits(visits, user, event):
        for n in visits:
            learner.impression(user(n), "a", ts=START_MS + n, id=event(n))
        learner.advance()
        return learner.status().misfits

    resent, nameless = misfits(range(40), lambda n: ("ann", "null")[n % 2], lambda n: n // 20)
    assert resent.startswith("90.0% of the events are skipped as resends")
    assert (
        nameless.startswith("50.0% of the events have a word such as null")
        and "one user" in nameless
    )
    assert misfits(range(40, 3000), str, str) == []


@pytest.mark.parametrize("form", [lambda one: one, msgspec.json.encode], ids=["message", "JSON"])
def test_a_slates_features_are_judged_with_its_context(form):
    recent = RecentValues(UNDECLARED)
    for score, expected in ((str, [("feature", "score", "number", "")]), (float, [])):
        for n in range(10):
            shown = Impression("ann", ["a", 7, Candidate("b", {"score": score(n / 7)})])
            recent.add("context", n, form(shown))
        assert list(map(msgspec.structs.astuple, recent.lookalikes(at_once=True))) == expected


def test_a_learner_judges_the_features_that_it_is_sent(learner):
    for n in range(10):
        learner.impression("ann", [{"item": "a", "features": {"score": f"0.{n}"}}], ts=START_MS + n)
    learner.advance()
    (quoted,) = learner.status().misfits
    assert quoted.startswith("The shown items' feature 'score' holds what look like numbers")


def test_learning_a_log_gives_exact_shares_and_an_example_of_each_side(learner, caplog):
    rows = [("impression", f"u{n % 10}", str(100 + n), START_MS + 1000 * n) for n in range(40)]
    rows += [("click", user, f"{item}.0", ts + 1) for _, user, item, ts in rows[:3]]
    rows += [("click", *rows[5][1:])]
    log = pl.DataFrame(rows, ["type", "user", "item", "ts"], orient="row")
    items = pl.DataFrame({"item": ["139", *(f"0{n}" for n in range(100, 139))], "kind": "a"})
    figures = learner.learn(
        log, items=items, users=pl.DataFrame({"user": ["u1", "u2", "u3"], "age": 9})
    )
    shares = figures.items_with_attributes, figures.users_with_attributes, figures.join_rate
    assert shares == (1 / 40, 0.3, 0.25)
    unmatched, unjoined = figures.misfits
    assert "'100' has none, and '0100' has" in unmatched
    assert "user 'u0' and item '100.0', and an impression 'u0' and '100'" in unjoined
    assert caplog.messages == figures.misfits
