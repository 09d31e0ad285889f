"""Known formats, each in made-up records of its publisher's shape."""

import json
import re
from pathlib import Path

import pytest

from freshrank import Learner
from freshrank.cli.options import log_flags
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_attributes, read_files, read_log
from freshrank.schema.events import CLICK, IMPRESSION

T = 1_767_225_600


def save(content, name="log"):
    lines = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    Path(name).write_text(lines, encoding="utf-8")
    return name


def flags(form=None, columns=None, types=None, header=None, **more):
    return load_settings(
        log=log_flags(form, columns and [columns], types and [types], header), **more
    )


def events(log, kind, *columns):
    return log.rows.filter(kind=kind).select(columns or ["user", "item"]).rows()


def learned(path, settings, **files):
    with Learner(settings, model="ftrl", learned_retrieval=False) as learner:
        figures = learner.learn(path, **files)
    return figures.predictions().height, figures.learned.clicks, figures.labels[:, 0].tolist()


def metarank(event, second, **own):
    return {"event": event, "id": f"{event}{second}", "timestamp": f"{T + second}000", **own}


def fields(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_metarank_has_its_items_its_batches_and_its_visitors_without_a_name():
    cards = [{"id": "a", "fields": fields(relevancy=2)}, {"id": "b"}]
    path = save([
        metarank("item", 0, item="a", fields=fields(genres=["x", "y"], emb=[0.5] * 384)),
        [
            metarank("ranking", 1, user="ann", items=cards, fields=fields(q="hat")),
            metarank("interaction", 2, user="ann", type="click", item="b", ranking="ranking1"),
        ],
        metarank("ranking", 3, items=cards),
        metarank("interaction", 4, type="click", item="a", ranking="ranking3"),
        metarank("interaction", 5, type="cart", item="a", ranking="ranking3"),
    ])  # fmt: skip
    log, items, _ = read_files(path, None, None, flags("metarank"))
    assert (items, log.contexts, log.unmapped) == (
        {"a": {"genres": ["x", "y"]}},
        [{"q": "hat"}, {}],
        1,
    )
    assert 'declare emb = "vector"' in log.misfits[0]
    assert learned(path, flags("metarank")) == (4, 2, [0, 1, 1, 0])
    assert read_log(path, flags("metarank", types="cart=click")).counts == (4, 3, 0)
    assert read_log(path, flags("metarank", feedback={"cart": {}})).actions == {"cart": 1}
    with pytest.raises(FreshrankError, match="add --format metarank"):
        read_log(path)


def test_later_attributes_in_a_dump_apply_at_their_time_and_no_sooner(monkeypatch):
    monkeypatch.setattr("freshrank.inputs.files.batches.LEAST_EVENTS", 1)
    shown = [metarank("ranking", n, user="ann", items=[{"id": "a"}, {"id": "b"}]) for n in range(9)]
    first = [metarank("item", 0, item="a", fields=fields(price=1)), metarank("user", 0, user="ann")]
    changes = [
        metarank("item", 5, item="a", fields=fields(price=2)),
        metarank("user", 6, user="ann", fields=fields(tier="gold")),
        metarank("item", 20, item="b", removed=True),
    ]
    seen, settings = [], flags("metarank", model="ftrl", learned_retrieval=False)
    with Learner(settings) as learner:
        join = learner.shell.join

        def watched(batch, *more, **keywords):
            if (is_shown := batch.rows["kind"] == IMPRESSION).any():
                price = learner.shell.listings.saved()["a"]["price"]
                seen.append((batch.rows["ts"][is_shown][0] // 1000 - T, price, (~is_shown).sum()))
            return join(batch, *more, **keywords)

        monkeypatch.setattr(learner.shell, "join", watched)
        learner.learn(save([*first, *changes, *shown]))
        assert learner.shell.listings.saved() == {"a": {"price": 2}, "b": None}
    assert seen == [(0, 1, 0), (5, 2, 0), (6, 2, 1)]


def track(event, second, **properties):
    return {
        "type": "track",
        "event": event,
        "messageId": f"m{second}",
        "userId": None,
        "anonymousId": "an",
        "timestamp": f"2026-01-01T00:00:0{second}.000Z",
        "context": {"library": {"name": "js"}, "locale": "en", "externalIds": [{"id": 1}]},
        "properties": properties,
    }


SEGMENT = [
    {"type": "identify", "userId": "ann", "traits": {"email": "ann@example.com"}},
    track(
        "Product List Viewed", 1, products=[{"product_id": "a", "position": 3}, {"product_id": "b"}]
    ),
    track("Product Clicked", 2, product_id="b"),
    track("Product Viewed", 3, product_id="c"),
]


@pytest.mark.parametrize("form", ["segment", "rudderstack"])
def test_segments_lists_are_impressions_and_a_products_own_page_is_none(form):
    for records in (SEGMENT, [{"batch": SEGMENT}]):
        log = read_log(save(records), flags(form))
        assert events(log, IMPRESSION, "item", "position") == [("a", 2), ("b", 3)]
        assert (events(log, CLICK), log.unmapped, log.misfits) == ([("an", "b")], 2, [])
    assert log.contexts[0] == {"event": "Product List Viewed", "locale": "en"}
    assert read_log("log", flags(form, types="Product Viewed=impression")).counts == (3, 1, 0)
    assert read_log("log", flags(form, types="Product Viewed=click")).counts == (2, 2, 0)


def test_flags_alone_can_describe_segments_events():
    columns = "type=event,user=anonymousId,ts=timestamp,item=properties.product_id"
    types = "product list viewed=impression,Product Viewed=impression,Product Clicked=click"
    settings = flags(None, columns + ",items=properties.products[].product_id", types)
    assert read_log(save(SEGMENT), settings).counts == (3, 1, 0)


PERSONALIZE = f"""\
USER_ID,ITEM_ID,EVENT_TYPE,TIMESTAMP,IMPRESSION
1,11,view,{T},
1,11,click,{T + 4},11|12|13
1,12,watch,{T + 900},13|12|11
"""


def test_a_click_may_carry_its_slate_and_is_learned_on_that_one():
    path = save(PERSONALIZE)
    columns = "user=user_id,item=item_id,ts=timestamp,type=event_type"
    carried = flags(None, columns + ",items=impression", "view=ignore,watch=click")
    for settings in (flags("personalize"), carried):
        assert learned(path, settings) == (6, 2, [1, 0, 0, 0, 1, 0])
    with pytest.raises(FreshrankError, match=r"no impression has an id.*--column items=impression"):
        read_log(path, flags(None, columns, "view=impression,watch=click"))
    event = {"eventType": "click", "itemId": "b", "sentAt": T, "impression": ["a", "b"]}
    put = save([{"trackingId": "t", "sessionId": "s", "eventList": [event]}])
    assert learned(put, flags("personalize")) == (2, 1, [0, 1])
    items = save(f"ITEM_ID,GENRES,PRICE,CREATION_TIMESTAMP\n11,a|b,2.5,{T}\n", "items")
    assert read_attributes(items, "item", flags("personalize")) == {
        "11": {"genres": ["a", "b"], "price": 2.5, "published": T}
    }


def test_mind_has_no_header_and_its_labels_in_its_slates():
    path = save(
        "1\tU1\t11/11/2019 9:05:58 AM\tN1 N2\tN3-1 N4-0 N10-1\n"
        "2\tU2\t11/2/2019 6:11:30 PM\t\tN3-0 N5-0\n"
    )
    log = read_log(path, flags("mind"))
    assert events(log, CLICK, "item", "ts") == [("N3", 1573463158000), ("N10", 1573463158000)]
    assert learned(path, flags("mind")) == (5, 2, [1, 0, 1, 0, 0])
    news = save(
        'N3\tsports\tgolf\t"Par" for 1\t\turl\t[]\t[]\nN4\ttv\tnews\t"Odd\tMore\turl\t[]\t[]\n',
        "news",
    )
    found = read_attributes(news, "item", flags("mind", attributes={"title": "text"}))
    assert found["N4"] == {"category": "tv", "subcategory": "news", "title": '"Odd'}
    with pytest.raises(FreshrankError, match=r"has no header.*--header"):
        read_log(path)


RECBOLE = "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
RECBOLE += "1\t10\t5\t881250949\n2\t11\t2\t891717742\n3\t11\t3.5\t891717743\n"
OWN = "user=user_id:token,item=item_id:token,ts=timestamp:float,click=rating:float>3"


@pytest.mark.parametrize(
    ("text", "given", "clicks", "dislikes"),
    [
        (RECBOLE, ["recbole"], [1, 0, 0], [0, 1, 0]),
        (RECBOLE, ["recbole", "click=rating:float >= 3"], [1, 0, 1], [0, 0, 0]),
        (RECBOLE, [None, OWN + ",dislike=rating:float=2"], [1, 0, 1], [0, 1, 0]),
        ("1::10::5::978300760\n2::11::2::978302109\n", ["movielens"], [1, 0], [0, 1]),
        (
            "1,10,5,978300760\n2,11,,978302109\n",
            [None, "click=stars>=4", None, "user,item,stars,ts"],
            [1, 0],
            [0, 0],
        ),
    ],
)
def test_a_comparison_turns_a_rating_into_labels(text, given, clicks, dislikes):
    rows = read_log(save(text), flags(*given)).rows
    assert (rows["click"].to_list(), rows["dislike"].to_list()) == (clicks, dislikes)


@pytest.mark.parametrize("rating", [-1, 8])
def test_a_rating_on_another_scale_than_recboles_usual_one_is_refused(rating):
    with pytest.raises(FreshrankError, match=r"line 5.*from 0 to 5"):
        read_log(save(f"{RECBOLE}4\t11\t{rating}\t891717744\n"), flags("recbole"))


def test_recboles_attribute_files_have_their_types_in_the_header():
    path = save("item_id:token\tclass:token_seq\tyear:token\n10\tWar Drama\t1995\n")
    expected = {"10": {"class": ["War", "Drama"], "year": 1995}}
    assert read_attributes(path, "item", flags("recbole")) == expected


@pytest.mark.parametrize("form", ["envelope", "with schema", "flattened"])
def test_a_dump_of_debeziums_changes_is_an_items_file(form):
    def change(op, row):
        if form == "flattened":
            return row | {"__deleted": str(op == "d").lower()}
        event = {
            "before": row if op == "d" else None,
            "after": None if op == "d" else row,
            "op": op,
        }
        return {"schema": {}, "payload": event} if form == "with schema" else event

    rows = [{"id": 1, "kind": "book"}, {"id": 2, "kind": "pen"}, {"id": 1, "kind": "map"}]
    path = save([*map(change, "ccu", rows), change("d", rows[1])])
    items = read_attributes(path, "item", flags("debezium"))
    assert ({name: own["kind"] for name, own in items.items()}, items.removed) == (
        {"1": "map"},
        {"2"},
    )


def test_ranklens_as_published_has_its_known_counts(real_logs):
    path = real_logs / "ranklens" / "as-published" / "events.jsonl.gz"
    log, items, _ = read_files(path, None, None, flags("metarank"))
    assert (log.counts, log.unmapped, log.bad) == ((235_200, 46_125, 0), 0, {})
    assert all(
        "genres" in items[item] for item in log.shown["item"].unique()[:100] if item in items
    )
    assert len(items) > 2500


@pytest.mark.parametrize("page", ["connecting", "logs", "registry"])
def test_the_manuals_examples_load(page):
    manual = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"```toml\n(.*?)```", manual, re.S)
    for example in examples:
        save(example, "freshrank.toml")
        settings = load_settings(registry={"password": "hush"} if "username" in example else None)
        assert bool(settings.mapping.sections) == ("[sources" in example)
    assert examples
